"""What it takes to put the native decoder inside a model, whichever library that comes from."""

from ...models.tensors import Unsupported
from .forward import Path, State, check_unobserved, is_installed, replace_forward, which_path
from .watch import STATE, Watch

__all__ = [
    "STATE",
    "Path",
    "State",
    "Unsupported",
    "Watch",
    "check_unobserved",
    "is_installed",
    "replace_forward",
    "which_path",
]
