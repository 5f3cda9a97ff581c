"""All that a plan knows about some tensors, read in one native call.

Asking a tensor for its dtype, sizes, strides, address and storage from Python takes longer than
updating a thousand of its elements. Here generated code asks torch's stable C interface instead.
"""

import ctypes
from array import array
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple

from numba import types

from ..codegen import (
    INT64,
    Integers,
    Native,
    Pointer,
    address_of,
    builtin,
    c_function,
    inline,
    packer,
    pointer,
    stack,
)
from . import _compat
from ._compat import TensorLayout
from .library import TORCH
from .tensors import PLAIN_TYPES, is_plain

_bytes_address = c_function(ctypes.pythonapi, "PyBytes_AsString", 1)
_new_bytes = c_function(ctypes.pythonapi, "PyBytes_FromStringAndSize", 2)
_length = c_function(ctypes.pythonapi, "PyTuple_Size", 1)
_item = c_function(ctypes.pythonapi, "PyTuple_GetItem", 2)
_type_of = c_function(ctypes.pythonapi, "PyObject_Type", 1)
_release = c_function(ctypes.pythonapi, "Py_DecRef", 1, types.void)
_element_size = c_function(TORCH, "aoti_torch_dtype_element_size", 1)
# Each of these takes a tensor and where to put the answer, and returns 0 unless it failed.
_dim, _dtype, _sizes, _strides, _address, _offset, _storage_size = (
    c_function(TORCH, f"aoti_torch_get_{name}", 2, types.int32)
    for name in ("dim", "dtype", "sizes", "strides", "data_ptr", "storage_offset", "storage_size")
)
_FIXED_WORDS = 3  # of a tensor, before its sizes and strides: dimensions, dtype and address


class _Known(NamedTuple):
    """What tells an ordinary tensor. The C interface cannot, so torch's keys are read directly."""

    none: int
    tensor_type: int
    parameter_type: int
    layout: TensorLayout


class _Facts(NamedTuple):
    """What the C interface says of a tensor."""

    dim: int
    dtype: int
    sizes: Integers
    strides: Integers
    address: int
    offset: int  # in elements
    storage_size: int  # in bytes


_FACTS = len(_Facts._fields)


@inline
def _word(address: int) -> int:
    return pointer(address, INT64)[0]


@inline
def _count_words(known: _Known, item: int, room: Pointer) -> int:
    """How many words describe `item`, or -1 if it is neither None nor an ordinary CPU tensor."""
    if item == known.none:
        return 1
    kind, tensor = _type_of(item), item + known.layout.handle_at
    _release(kind)
    if kind != known.tensor_type and kind != known.parameter_type:
        return -1
    keys = _word(_word(tensor) + known.layout.keys_at)
    if keys != known.layout.keys and keys != known.layout.inference_keys:
        return -1
    return -1 if _dim(tensor, address_of(room)) else _FIXED_WORDS + 2 * room[0]


@inline
def _ask(tensor: int, room: Pointer) -> int:
    """Fill `room` with `_Facts`. Returns 0 unless torch failed."""
    room[1] = 0  # a dtype fills half a word
    return (
        _dim(tensor, address_of(room))
        | _dtype(tensor, address_of(room + 1))
        | _sizes(tensor, address_of(room + 2))
        | _strides(tensor, address_of(room + 3))
        | _address(tensor, address_of(room + 4))
        | _offset(tensor, address_of(room + 5))
        | _storage_size(tensor, address_of(room + 6))
    )


@inline
def _describe(tensor: int, is_pinned: bool, words: Pointer, room: Pointer) -> int:
    """Fill `words` and return how many, or -1 if the storage does not hold the tensor."""
    if _ask(tensor, room):
        return -1
    dim, dtype, sizes, strides, address, last, storage_size = pointer(room, _Facts)[0]
    words[0], words[1], words[2] = dim, dtype, address if is_pinned else 0
    is_empty = False
    for i in range(dim):
        words[_FIXED_WORDS + 2 * i], words[_FIXED_WORDS + 2 * i + 1] = sizes[i], strides[i]
        last, is_empty = last + (sizes[i] - 1) * strides[i], is_empty or sizes[i] == 0
    fits = address != 0 and (last + 1) * _element_size(dtype) <= storage_size
    return _FIXED_WORDS + 2 * dim if fits or is_empty else -1


@Native
def native_fingerprint(constants: int, arguments: int, _: int) -> int:
    """Count the words, and then write them into a new `bytes`."""
    known, tuples = pointer(_bytes_address(constants), _Known)[0], pointer(arguments, INT64)
    room, size = stack(INT64, _FACTS), 0
    for group in range(2):
        for i in range(_length(tuples[group])):
            count = _count_words(known, _item(tuples[group], i), room)
            if count < 0:
                return _new_bytes(0, 0)
            size += count
    result = _new_bytes(0, 8 * (1 + size))
    if not result:
        return 0
    words, at = pointer(_bytes_address(result), INT64), 1
    words[0] = _length(tuples[0])
    for group in range(2):
        for i in range(_length(tuples[group])):
            item, count = _item(tuples[group], i), 1
            words[at] = -1
            if item != known.none:
                count = _describe(item + known.layout.handle_at, group == 1, words + at, room)
            if count < 0:
                _release(result)
                return _new_bytes(0, 0)
            at += count
    return result


def _facts(tensor: Any, is_pinned: bool) -> Hashable:
    if tensor is None:
        return None
    if not is_plain(tensor):
        raise TypeError
    address, room = tensor.data_ptr(), tensor.untyped_storage().nbytes()
    place = address if is_pinned else bool(address), tensor.storage_offset(), room
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg(), place


def python_fingerprint(moving: tuple[Any, ...], pinned: tuple[Any, ...]) -> Hashable:
    """For a torch whose tensors cannot be read natively. It vouches for no storage, but holds its
    size, so that it differs from that of any call that was checked.
    """
    try:
        return (*[_facts(t, False) for t in moving], ..., *[_facts(t, True) for t in pinned])
    except (TypeError, RuntimeError):
        return ()


@cache
def fingerprinter() -> Callable[[tuple[Any, ...], tuple[Any, ...]], Hashable]:
    """A function of two tuples of tensors or None: those that may move, and those that may not.

    Its results are equal if all dtypes, sizes and strides are, and the second tuple's addresses.
    They are empty unless every tensor is an ordinary one on the CPU, within its storage.
    """
    if _compat.TENSOR_LAYOUT is None:
        return python_fingerprint
    tensor, parameter = map(id, PLAIN_TYPES)
    known = _Known(id(None), tensor, parameter, _compat.TENSOR_LAYOUT)
    return builtin(native_fingerprint, array("q", packer(_Known)(known)).tobytes())
