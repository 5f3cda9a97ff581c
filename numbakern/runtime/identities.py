"""A digest of which objects some dicts hold, quick enough to take of a model at every token."""

import ctypes
from functools import cache
from typing import Any

from numba import types

from ..codegen import INT64, Native, address_of, builtin, c_function, pointer, stack

_length = c_function(ctypes.pythonapi, "PyTuple_Size", 1)
_item = c_function(ctypes.pythonapi, "PyTuple_GetItem", 2)
_next = c_function(ctypes.pythonapi, "PyDict_Next", 4, types.int32)
_new_integer = c_function(ctypes.pythonapi, "PyLong_FromLongLong", 1)
_ODD = 0x5851F42D4C957F2D  # so that each step is reversible, and one changed value always shows


@Native
def native_identities(_: int, arguments: int, __: int) -> int:
    tables, room, digest = pointer(arguments, INT64)[0], stack(INT64, 3), 0
    for i in range(_length(tables)):
        table, room[0] = _item(tables, i), 0
        while _next(table, address_of(room), address_of(room + 1), address_of(room + 2)):
            digest = ((digest ^ room[1]) * _ODD ^ room[2]) * _ODD
        digest = (digest + 1) * _ODD
    return _new_integer(digest)


@cache
def _function() -> Any:
    return builtin(native_identities, b"")


def identities(tables: tuple[dict[Any, Any], ...]) -> int:
    return _function()(tables)
