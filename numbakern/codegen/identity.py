"""A digest of all that a function's machine code depends on: its bytecode, and that of whatever it
refers to, with every constant. Names and files prove nothing: two rules may share a name, and a
notebook has no file.
"""

import dataclasses
import hashlib
import sys
import sysconfig
import uuid
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import resources
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, get_args, get_origin, get_type_hints
from weakref import WeakKeyDictionary

import llvmlite
import numba
import numpy as np

from .._version import __version__
from ._compat.facts import overloads_of
from .target import TARGET

# Their code is covered by their version.
_LIBRARIES = {*sys.stdlib_module_names, "llvmlite", "numba", "numpy", "torch"} - {"__main__"}
_PLAIN = (
    int,
    float,
    complex,
    str,
    bytes,
    type(None),
    type(...),
    range,
    slice,
    np.generic,
    np.dtype,
)

latest: WeakKeyDictionary[Callable[..., Any], str] = WeakKeyDictionary()
"""Each function's digest when it was last looked at, so that stale lowerings are not reused."""


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _toolchain() -> str:
    """Python's ABI counts, since the size of an object's header is compiled in."""
    own = resources.files(__package__)
    files = [*own.iterdir(), *own.joinpath("_compat").iterdir()]
    sources = [(f.name, f.read_bytes()) for f in files if f.name.endswith((".py", ".pyc"))]
    abi = sys.version, sysconfig.get_config_var("SOABI"), object.__basicsize__
    versions = __version__, numba.__version__, llvmlite.__version__, np.__version__
    return _hash(TARGET, abi, versions, sorted(sources))


# Taken on import, so that it describes the code that this process runs, whatever is edited later.
TOOLCHAIN = _toolchain()


def global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from global_names(constant)


def _is_library(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _LIBRARIES


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[Any, str] = {}

    def function(self, function: FunctionType) -> str:
        if function not in self._seen:
            self._seen[function] = function.__qualname__  # what a recursive call sees
            latest[function] = self._seen[function] = self._body(function)
        return self._seen[function]

    def _body(self, function: FunctionType) -> str:
        if _is_library(function.__globals__.get("__name__")):
            return f"{function.__module__}.{function.__qualname__}"
        names = tuple(dict.fromkeys(global_names(function.__code__)))
        used = [cell.cell_contents for cell in function.__closure__ or ()], function.__defaults__
        if function.__globals__.get("__package__") == __package__:  # TOOLCHAIN covers its globals
            return _hash(function.__qualname__, self.value(used, ()))
        found = {name: function.__globals__[name] for name in names if name in function.__globals__}
        return _hash(self.value((function.__code__, used, found, overloads_of(function)), names))

    def value(self, value: Any, names: tuple[str, ...]) -> Any:
        """Something whose repr tells `value` from any other. `names` may be a module's members."""
        if isinstance(value, _PLAIN):
            return type(value).__name__, repr(value)
        if isinstance(value, FunctionType):
            return self.function(value)
        walk, kind = partial(self.value, names=names), type(value)
        if isinstance(value, (tuple, list)):
            return kind.__name__ if kind in (tuple, list) else walk(kind), list(map(walk, value))
        if isinstance(value, dict):
            return "dict", list(map(walk, value)), list(map(walk, value.values()))
        if isinstance(value, numba.types.Type):
            return kind.__name__, repr(value)
        if isinstance(value, (set, frozenset)):
            return sorted(repr(walk(item)) for item in value)
        if isinstance(value, np.ndarray):
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, CodeType):
            counts = value.co_argcount, value.co_kwonlyargcount
            return value.co_code, value.co_names, value.co_varnames, counts, walk(value.co_consts)
        if isinstance(value, ModuleType):
            members = {name: vars(value)[name] for name in names if name in vars(value)}
            rest = tuple(name for name in names if not isinstance(members.get(name), ModuleType))
            return value.__name__ if _is_library(value.__name__) else self.value(members, rest)
        if get_origin(value):  # an annotation
            return walk(get_args(value))
        if isinstance(value, type) and hasattr(value, "_fields"):
            return _record(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return walk([getattr(value, field.name) for field in dataclasses.fields(value)])
        if isinstance(value, numba.types.ExternalFunction):
            return value.symbol, repr(value.sig)
        if hasattr(value, "__wrapped__"):  # inline, an operation, or a user's @njit
            return walk((value.__wrapped__, getattr(value, "targetoptions", None)))
        if isinstance(value, type) and value.__module__.startswith(f"{__package__}."):
            return value.__name__  # TOOLCHAIN covers it
        is_named = isinstance(value, (type, BuiltinFunctionType, np.ufunc))
        if is_named and _is_library(module := getattr(value, "__module__", "numpy")):
            return module, value.__name__
        return uuid.uuid4().hex  # we cannot see into it, so its kernel is compiled every time


@cache
def _record(record: Any) -> str:
    hints = get_type_hints(record, include_extras=True)
    return _hash(record._fields, _Walk().value((hints, getattr(record, "_field_defaults", ())), ()))


def digest(function: Any, *more: Any) -> str:
    return _hash(TOOLCHAIN, _Walk().value((function, *more), ()))
