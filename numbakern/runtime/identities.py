"""A digest of what some objects and dicts hold, quick enough to take of a model at every token."""

import ctypes
from functools import cache
from typing import Any

from numba import types

from ..codegen import (
    INT64,
    Native,
    Pointer,
    address_of,
    builtin,
    c_function,
    inline,
    pointer,
    prefetch,
    stack,
)
from ._compat import DICT_VERSION_AT, TYPE_AT

_length = c_function(ctypes.pythonapi, "PyTuple_Size", 1)
_item = c_function(ctypes.pythonapi, "PyTuple_GetItem", 2)
_next = c_function(ctypes.pythonapi, "PyDict_Next", 4, types.int32)
_attributes = c_function(ctypes.pythonapi, "PyObject_GenericGetDict", 2)
_release = c_function(ctypes.pythonapi, "Py_DecRef", 1, types.void)
_new_integer = c_function(ctypes.pythonapi, "PyLong_FromLongLong", 1)
_ODD = 0x5851F42D4C957F2D  # so that each step is reversible, and one changed value always shows
_AHEAD = 16  # of all that a token has pushed out of the cache, so many are fetched at once


@inline
def _contents(digest: int, table: int, room: Pointer) -> int:
    room[0] = 0
    while _next(table, address_of(room), address_of(room + 1), address_of(room + 2)):
        digest = ((digest ^ room[1]) * _ODD ^ room[2]) * _ODD
    return (digest + 1) * _ODD


@inline
def _version(digest: int, table: int, _: Pointer) -> int:
    return (digest ^ pointer(table + DICT_VERSION_AT, INT64)[0]) * _ODD


@inline
def _fetch_ahead(items: int, i: int) -> None:
    prefetch(pointer(_item(items, min(i + _AHEAD, _length(items) - 1)), INT64))


@cache
def _native(by_version: bool) -> Native:
    mix = _version if by_version else _contents

    def identities(_: int, arguments: int, __: int) -> int:
        objects, tables = pointer(arguments, INT64)[0], pointer(arguments, INT64)[1]
        room, digest = stack(INT64, 3), 0
        for i in range(_length(tables)):
            _fetch_ahead(tables, i)
            digest = mix(digest, _item(tables, i), room)
        for i in range(_length(objects)):
            _fetch_ahead(objects, i)
            attributes = _attributes(_item(objects, i), 0)
            if not attributes:
                return 0
            digest = mix(digest ^ pointer(_item(objects, i) + TYPE_AT, INT64)[0], attributes, room)
            _release(attributes)
        return _new_integer(digest)

    return Native(identities)


def natives() -> set[Native]:
    return {_native(False), _native(bool(DICT_VERSION_AT))}


@cache
def _function(by_version: bool) -> Any:
    return builtin(_native(by_version), b"")


def identities(objects: tuple[Any, ...], tables: tuple[dict[Any, Any], ...]) -> int:
    """Of the classes and attributes of `objects`, and of the keys and values of `tables`."""
    return _function(False)(objects, tables)


def edits(objects: tuple[Any, ...], tables: tuple[dict[Any, Any], ...]) -> int:
    """As `identities`, and on some Pythons much quicker. A change that was undone may show too."""
    return _function(bool(DICT_VERSION_AT))(objects, tables)
