"""A file for each kind of block: what it is told, its loops, and how a description becomes that.

Each is a `threaded` function of two addresses, those of the `Step` and of its own plan. The step
calls it by its own address, so a model compiles only the kinds that it has.
"""
