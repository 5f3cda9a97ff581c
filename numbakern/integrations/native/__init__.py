"""What it takes to put the native decoder inside a model, whichever library that comes from."""

from .forward import (
    State,
    Unsupported,
    check_unobserved,
    is_installed,
    own_forward,
    replace_forward,
)
from .watch import STATE, Watch

__all__ = [
    "STATE",
    "State",
    "Unsupported",
    "Watch",
    "check_unobserved",
    "is_installed",
    "own_forward",
    "replace_forward",
]
