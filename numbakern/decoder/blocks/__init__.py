"""A file for each kind of block. Each is a record of weights, with the methods of a `Body`.

So one file has what a block computes, its checks, its state and its kernels' calls, and nothing
else asks what kind it is.
"""
