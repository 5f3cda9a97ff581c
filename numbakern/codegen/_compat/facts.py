"""What Numba and numpy know, and have no public way to tell."""

import ctypes
from functools import lru_cache
from importlib import import_module
from typing import Any

from .names import builtin_registry

ARRAY_WORDS = 7


def array_words(array: Any) -> list[int]:
    """A flat array as compiled code holds it: with no owner, and no Python object."""
    return [0, 0, array.size, array.itemsize, array.ctypes.data, array.size, array.itemsize]


@lru_cache(maxsize=1)
def _registered(count: int) -> dict[int, list[Any]]:
    kinds: dict[int, list[Any]] = {}
    for value, kind in builtin_registry.globals[:count]:
        kinds.setdefault(id(value), []).append(kind)
    return kinds


def overloads_of(function: Any) -> list[Any]:
    """What `@overload` has registered to stand for a function in compiled code."""
    kinds = _registered(len(builtin_registry.globals)).get(id(function), ())
    return [
        getattr(t, "_overload_func", t) for kind in kinds for t in getattr(kind, "templates", ())
    ]


def numpy_cpu_features() -> dict[str, bool]:
    """Without them, Arm's dot products go unused. numpy 1.26.0 has only the second place."""
    for package in ("_core", "core"):
        try:
            return dict(import_module(f"numpy.{package}._multiarray_umath").__cpu_features__)
        except (ImportError, AttributeError):
            continue
    return {}


def numbas_thread_count() -> list[int]:
    """The addresses of the C functions that get and set it, in Numba's started layer. Its own
    wrappers cannot be cached. Without them, all its threads wake, and the spare ones do nothing.
    """
    layer = import_module("numba.np.ufunc.parallel")
    found: list[Any] = [getattr(layer, f"_{verb}_num_threads", None) for verb in ("get", "set")]
    return [ctypes.cast(f, ctypes.c_void_p).value or 0 for f in found] if all(found) else [0, 0]
