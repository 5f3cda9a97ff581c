"""Attention's kernels, each for one sequence. They compute in float32."""
