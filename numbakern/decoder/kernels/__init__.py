"""The kernels of a decoder, beside its matmuls and experts. All of them compute in float32."""
