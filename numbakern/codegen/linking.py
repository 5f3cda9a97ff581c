"""Calling C libraries from generated code, and generated code as a built-in Python function.

Every argument and result is a 64-bit integer, which on all our targets is how an address travels.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba import types

from .native import Native

_FASTCALL = 0x80  # Python's flag for a function of (self, arguments, how many)


def c_function(library: ctypes.CDLL, name: str, arguments: int, result: Any = types.int64) -> Any:
    """A function of `library` for generated code to call. It must not throw."""
    llvm.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
    return types.ExternalFunction(name, result(*[types.int64] * arguments))


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin(native: Native, constants: bytes) -> Callable[..., Any]:
    """Python's own kind of function, which holds the GIL and converts no argument.

    `native` gets the addresses of `constants` and of the array of arguments, and their number. It
    returns that of a new reference.
    """
    definition = _MethodDefinition(b"native", native.load(), _FASTCALL, None)
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)
    new = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # The last argument becomes `__module__`. It is only there to keep the definition alive.
    return new(ctypes.addressof(definition), id(constants), id(definition))
