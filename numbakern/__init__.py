"""Fast CPU kernels for PyTorch, generated at run time by Numba."""

from . import arrays, decoder, lang, moe, optim
from ._version import __version__ as __version__
from .integrations.loading import load
from .quantized.linear import Int8Linear
from .quantized.tensor import QuantizedWeight
from .runtime.threads import get_backend, set_backend

__all__ = [
    "Int8Linear",
    "QuantizedWeight",
    "arrays",
    "decoder",
    "get_backend",
    "lang",
    "load",
    "moe",
    "optim",
    "set_backend",
]
