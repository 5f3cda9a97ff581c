"""Weight formats, the kernels that read them in place, and linear layers."""
