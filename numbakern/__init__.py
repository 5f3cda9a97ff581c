"""Fast CPU kernels for PyTorch, generated at run time by Numba."""

from . import moe, optim
from .quantized.linear import Int8Linear

__version__ = "0.1.0"
__all__ = ["Int8Linear", "moe", "optim"]
