"""Addresses that differ from one process to the next, in code that is cached.

The code holds only a name, and gets the address when it is loaded. So whatever lies there is
compiled or built only if some code needs it.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba import types

from ._compat.caching import UNCACHEABLE
from .datatypes import I8, I64, Definition
from .target import CACHE_LINE
from .vectors import operation

_finders: dict[str, Callable[[], int]] = {}


def _symbol(name: str) -> str:
    """Numba then keeps a user's function that calls ours out of its own cache, which could not
    supply the address.
    """
    return f"{UNCACHEABLE}.numbakern.{name}"


def is_ours(symbol: str) -> bool:
    return symbol in _finders


@cache
def resolve(symbol: str) -> None:
    llvm.add_symbol(symbol, _finders[symbol]())


def address_named(builder: ir.IRBuilder, name: str) -> Any:
    resolve(symbol := _symbol(name))
    found = builder.module.globals.get(symbol) or ir.GlobalVariable(builder.module, I8, symbol)
    return builder.ptrtoint(found, I64)


def linked(name: str, find: Callable[[], int]) -> Callable[[], int]:
    """For `threaded` code, a function that gives what `find` returned when it was first needed."""
    _finders[_symbol(name)] = find

    @operation
    def address(_: Any) -> Definition:
        return types.int64(), lambda _, builder, *__: address_named(builder, name)

    return address


def shared_words(name: str, count: int) -> tuple[np.ndarray, Callable[[], int]]:
    """Zeroed int64s on a cache line, and for any generated code a function that gives their
    address. They are never freed, since a thread may still read them while Python shuts down.
    """
    memory = np.zeros(count + CACHE_LINE // 8, np.int64)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
    words = memory[-memory.ctypes.data % CACHE_LINE // 8 :][:count]
    address = linked(name, lambda: words.ctypes.data)
    resolve(_symbol(name))
    return words, address
