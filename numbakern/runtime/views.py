"""Zero-copy numpy views of checked tensors, which is how a kernel gets them.

A view is made from the tensor's address and owns nothing. `Tensor.numpy()` would leave the storage
unresizable, which breaks FSDP, and `np.from_dlpack` takes ten times as long; neither takes
bfloat16. So the caller keeps the tensor alive, and in its place, for as long as it uses the view.
"""

import ctypes
import sys
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from .tensors import span

# 16-bit floats are seen as integers, which `codegen.floats` turns back.
DTYPES: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype(np.float32),
    torch.bfloat16: np.dtype(np.uint16),
    torch.float16: np.dtype(np.int16),
    torch.int64: np.dtype(np.int64),
}
NO_BYTES, NO_INTEGERS = np.empty(0, np.int8), np.empty(0, np.int64)

_FIRST = 1  # numpy would take a buffer at address 0 for none
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize // 2)).from_address(_FIRST))


@lru_cache(maxsize=256)  # torch's allocator hands out the same few addresses again and again
def _view(address: int, first: int, count: int, width: int, dtype: torch.dtype) -> np.ndarray:
    start = address + first * width * dtype.itemsize
    return np.ndarray((count, width), DTYPES[dtype], _MEMORY, start - _FIRST)


def rows_of(tensor: Tensor, first: int, count: int, width: int) -> np.ndarray:
    """[count, width] of a contiguous tensor that is seen as rows of that width. It is not empty."""
    return _view(tensor.data_ptr(), first, count, width, tensor.dtype)


def flat(tensor: Tensor) -> np.ndarray:
    """All of a contiguous tensor that is not empty."""
    return np.ndarray(tensor.numel(), DTYPES[tensor.dtype], _MEMORY, tensor.data_ptr() - _FIRST)


def bytes_in(tensor: Tensor | None) -> np.ndarray:
    """From a tensor's first element to its last, whatever its dtype and strides."""
    if tensor is None or not tensor.numel():
        return NO_BYTES
    return np.ndarray(span(tensor) * tensor.itemsize, np.int8, _MEMORY, tensor.data_ptr() - _FIRST)
