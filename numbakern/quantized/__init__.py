"""The int8 weight format, the matmul kernels that read it in place, and `Int8Linear`."""
