"""Checking numpy arguments while Numba types a call, so that a wrong one costs no compiling."""

from collections.abc import Sequence
from typing import Any

from numba import types

FLOATS = (types.float32, types.float64)


def check_array(name: str, kind: Any, dtypes: Sequence[Any], dims: int | None = None) -> None:
    if not isinstance(kind, types.Array):
        raise TypeError(f"{name} must be a numpy array, but is {kind}")
    if kind.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {kind.dtype}; convert it to {wanted}")
    if dims not in (None, kind.ndim):
        raise ValueError(f"{name} has {kind.ndim} dimensions, but must have {dims}")


def check_number(name: str, kind: Any, is_whole: bool = False) -> None:
    if not isinstance(kind, types.Integer if is_whole else (types.Integer, types.Float)):
        raise TypeError(f"{name} must be {'an integer' if is_whole else 'a number'}, but is {kind}")
