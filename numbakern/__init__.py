"""Fast CPU kernels for PyTorch, generated at run time by Numba."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import moe
from ._version import __version__ as __version__
from .integrations.loading import load
from .quantized.linear import Int8Linear
from .quantized.tensor import QuantizedWeight
from .runtime.threads import get_backend, set_backend

if TYPE_CHECKING:
    from . import arrays, decoder, lang, optim
    from .engine import Engine

__all__ = [
    "Engine",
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


def __getattr__(name: str) -> Any:
    """The modules that register no operator with torch are imported on first use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "Engine":
        return import_module(".engine", __name__).Engine
    return import_module(f".{name}", __name__)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
