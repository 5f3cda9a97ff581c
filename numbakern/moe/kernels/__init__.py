"""The kernels around an MoE layer's matmuls.

T tokens of width D each choose A of E experts of inner width I. A *choice* is numbered by its
token, and its *slot* is its place once all are sorted by expert.
"""
