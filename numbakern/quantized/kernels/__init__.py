"""The kernels that read quantised weights where they lie."""
