"""All that a plan knows about some tensors, read in one native call.

Asking a tensor for its dtype, sizes, strides, address and storage from Python takes longer than
updating a thousand of its elements. Here generated code asks torch's stable C interface instead.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from numba import types

from ..codegen import (
    INT64,
    Integers,
    Native,
    address_of,
    builtin,
    c_function,
    inline,
    pointer,
    stack,
)
from ..codegen.records import layout
from .library import TORCH
from .tensors import PLAIN_TYPES, is_plain

_bytes_address = c_function(ctypes.pythonapi, "PyBytes_AsString", 1)
_new_bytes = c_function(ctypes.pythonapi, "PyBytes_FromStringAndSize", 2)
_length = c_function(ctypes.pythonapi, "PyTuple_Size", 1)
_item = c_function(ctypes.pythonapi, "PyTuple_GetItem", 2)
_release = c_function(ctypes.pythonapi, "Py_DecRef", 1, types.void)
_element_size = c_function(TORCH, "aoti_torch_dtype_element_size", 1)
# Each of these takes a tensor and where to put the answer, and returns 0 unless it failed.
_dim, _dtype, _sizes, _strides, _address, _offset, _storage_size = (
    c_function(TORCH, f"aoti_torch_get_{name}", 2, types.int32)
    for name in ("dim", "dtype", "sizes", "strides", "data_ptr", "storage_offset", "storage_size")
)
_TYPE_AT = object.__basicsize__ - 8  # an object's header ends with its type
_LARGEST_TENSOR = 26 * 8  # bytes: the bound that torch asserts for its C++ object
_FIXED_WORDS = 3  # of a tensor, before its sizes and strides: dimensions, dtype and address


class _Known(NamedTuple):
    """What tells an ordinary tensor. The C interface cannot, so two words are read directly."""

    none: int
    tensor_type: int
    parameter_type: int
    handle_at: int  # where in the Python object its C++ tensor lies
    keys_at: int  # and where in that its dispatch keys do: device, layout, negation, wrappers
    keys: int
    inference_keys: int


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
def _word(address: int) -> Any:
    return pointer(address, INT64)[0]


@inline
def _count_words(known: Any, item: int, room: Any) -> Any:
    """How many words describe `item`, or -1 if it is neither None nor an ordinary CPU tensor."""
    if item == known.none:
        return 1
    kind, tensor = _word(item + _TYPE_AT), item + known.handle_at
    if kind != known.tensor_type and kind != known.parameter_type:
        return -1
    keys = _word(_word(tensor) + known.keys_at)
    if keys != known.keys and keys != known.inference_keys:
        return -1
    return -1 if _dim(tensor, address_of(room)) else _FIXED_WORDS + 2 * room[0]


@inline
def _ask(tensor: int, room: Any) -> Any:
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
def _describe(tensor: int, is_pinned: bool, words: Any, room: Any) -> Any:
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
                count = _describe(item + known.handle_at, group == 1, words + at, room)
            if count < 0:
                _release(result)
                return _new_bytes(0, 0)
            at += count
    return result


def _place_of(value: int, start: int, size: int) -> int | None:
    read = ctypes.c_uint64.from_address
    return next((at for at in range(0, size, 8) if read(start + at).value == value), None)


def _find_known() -> _Known | None:
    """Look at two tensors to see where this torch keeps their handle and their keys."""
    places, keys = set(), []
    for is_inference in (False, True):
        with torch.inference_mode(is_inference):
            probe = torch.empty(1, device="cpu")
        keys.append(torch._C._dispatch_keys(probe).raw_repr())
        handle_at = _place_of(probe._cdata, id(probe), torch._C.TensorBase.__basicsize__)
        places |= {(handle_at, _place_of(keys[-1], probe._cdata, _LARGEST_TENSOR))}
    handle_at, keys_at = places.pop()
    if places or not (handle_at and keys_at and is_plain(probe)):
        return None
    return _Known._make((id(None), *map(id, PLAIN_TYPES), handle_at, keys_at, *keys))


_KNOWN = _find_known()  # on import, when no transform is wrapping new tensors


@cache
def fingerprinter() -> Callable[[tuple[Any, ...], tuple[Any, ...]], bytes]:
    """A function of two tuples of tensors or None: those that may move, and those that may not.

    Its results are equal if all dtypes, sizes and strides are, and the second tuple's addresses.
    They are empty unless every tensor is an ordinary one on the CPU, within its storage.
    """
    if _KNOWN is None:
        return lambda *_: b""  # which costs time alone: every call is then checked in full
    return builtin(native_fingerprint, layout(_Known).pack(*_KNOWN))
