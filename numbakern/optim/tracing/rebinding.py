"""Copies of a user's functions in which `math`, `min`, `max` and `float` take symbols.

numpy and torch ask their arguments how to handle them, but these insist on floats. Only the
copies' own globals differ, so nothing else in the process is touched.
"""

import builtins
import math
import sys
from collections.abc import Callable
from functools import partial, reduce
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any

from numba.extending import is_jitted

from ...codegen.identity import global_names
from . import words
from .symbols import Symbol, called

_LIBRARIES = {*sys.stdlib_module_names, "numba", "numpy", "torch"} - {"__main__", "math"}


def _has_symbol(values: Any) -> bool:
    return any(isinstance(value, Symbol) for value in values)


def _from_math(function: Any, *values: Any) -> Any:
    return called("math", function.__name__, values) if _has_symbol(values) else function(*values)


def _extreme(builtin: Any, word: Any, *values: Any, **keywords: Any) -> Any:
    values = tuple(values[0]) if len(values) == 1 else values
    if _has_symbol(values) and not keywords:
        return reduce(word, values)
    return builtin(values, **keywords)


class _IsFloat(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, (float, Symbol))


class _Float(float, metaclass=_IsFloat):
    def __new__(cls, value: Any = 0.0) -> Any:
        return value if isinstance(value, Symbol) else float(value)


_BUILTINS = vars(builtins) | {
    "max": partial(_extreme, max, words.maximum),
    "min": partial(_extreme, min, words.minimum),
    "float": _Float,
}


class _Module:
    def __init__(self, module: ModuleType, rebind: Callable[[Any], Any]) -> None:
        self.__module, self.__rebind = module, rebind

    def __getattr__(self, name: str) -> Any:
        return self.__rebind(getattr(self.__module, name))


def _is_users(module: str | None) -> bool:
    name = module or ""
    return name.partition(".")[0] not in _LIBRARIES and not name.startswith(__package__)


def _rebound(copies: dict[Any, Any], value: Any) -> Any:
    rebind = partial(_rebound, copies)
    if is_jitted(value):
        return rebind(value.py_func)
    if isinstance(value, BuiltinFunctionType) and value.__self__ is math:
        return partial(_from_math, value)
    if isinstance(value, ModuleType) and _is_users(value.__name__):
        return _Module(value, rebind)
    if not (isinstance(value, FunctionType) and _is_users(value.__globals__.get("__name__"))):
        return value
    if value not in copies:
        importing = {"__import__": lambda *arguments: rebind(__import__(*arguments))}
        names = {**value.__globals__, "__builtins__": _BUILTINS | importing}
        cells = tuple(CellType() for _ in value.__closure__ or ())
        copies[value] = FunctionType(value.__code__, names, None, value.__defaults__, cells)
        copies[value].__kwdefaults__ = value.__kwdefaults__
        names |= {key: rebind(names[key]) for key in global_names(value.__code__) if key in names}
        for cell, original in zip(cells, value.__closure__ or (), strict=True):
            cell.cell_contents = rebind(original.cell_contents)
    return copies[value]


def for_symbols(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, and every function of the user's that it names, as they are now."""
    return _rebound({}, function)
