"""Keys and values that grow in place."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..runtime.scratch import aligned_bytes
from ..runtime.tensors import FLOAT_DTYPES, check, check_storage
from .kernels.heads import Shelf

SPARE_TOKENS = 64  # and a quarter more each time that it grows, so that copying costs little


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """From numpy, which asks for huge pages. Zeros, since saving a view saves the rest too."""
    with torch.inference_mode(False):
        return (
            torch.from_numpy(aligned_bytes(prod(shape) * dtype.itemsize, np.zeros))
            .view(dtype)
            .view(shape)
        )


class LayerCache:
    """`memory` is [2, batch, key heads, room, width], and starts at token number `first`."""

    def __init__(self, memory: Tensor, window: int | None) -> None:
        self.window = window
        self._adopt(memory, 0)

    def _adopt(self, memory: Tensor, first: int) -> None:
        skipped = first * memory.stride(3) * memory.itemsize
        keys, values = (half.data_ptr() - skipped for half in memory)
        self.memory, self.first, self._end = memory, first, first + memory.shape[3]
        self._address, self._layout = memory.data_ptr(), (tuple(memory.shape), memory.stride())
        self.shelf = Shelf(keys=keys, values=values, head_stride=memory.stride(2))

    def __getstate__(self) -> tuple[Tensor, int, int | None]:
        return self.memory, self.first, self.window

    def __setstate__(self, state: tuple[Tensor, int, int | None]) -> None:
        self.window = state[2]
        self._adopt(*state[:2])

    def reserve(self, length: int, more: int) -> bool:
        """Make room after token `length`, and say if it moved. It then drops what no query sees."""
        if self.memory.data_ptr() != self._address:  # it was shared with another process, say
            check_storage("the cache", self.memory)
            self._adopt(self.memory, self.first)
        if is_full := length + more > self._end:
            first = max(length + 1 - self.window if self.window else 0, self.first)
            self.hold(self.span(first, length), length, more)
        return is_full

    def hold(self, keys_and_values: Sequence[Tensor] | Tensor, length: int, more: int) -> None:
        """Start again from a copy of these, which end at token `length`."""
        (_, batch, heads, _, width), held = self.memory.shape, keys_and_values[0].shape[2]
        room = (held + more) * 5 // 4 + SPARE_TOKENS
        memory = _empty((2, batch, heads, room, width), self.memory.dtype)
        for target, source in zip(memory[:, :, :, :held], keys_and_values, strict=True):
            target.copy_(source.detach())
        self._adopt(memory, length - held)

    def keys_and_values(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The two halves of `span`, in fewer calls of torch."""
        (shape, (half, *strides)), memory = self._layout, self.memory
        size, offset = (*shape[1:3], stop - start, shape[4]), (start - self.first) * strides[2]
        offset += int(memory.storage_offset())
        keys = memory.as_strided(size, strides, offset)
        return keys, memory.as_strided(size, strides, offset + half)

    def span(self, start: int, stop: int) -> Tensor:
        return self.memory.narrow(3, start - self.first, stop - start)


class FixedLayer(NamedTuple):
    """Stands in for a `LayerCache`, in a model's own static cache. It never moves or grows."""

    keys: Tensor
    values: Tensor
    shape: tuple[int, int, int, int]  # of both: batch, key heads, room, width
    dtype: torch.dtype
    window: None = None

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.keys.data_ptr(), self.values.data_ptr(), prod(self.shape[2:]))

    def reserve(self, length: int, more: int) -> bool:
        for tensor in (self.keys, self.values):
            check("the cache", tensor, (self.dtype,))
            if tensor.shape != self.shape or not tensor.is_contiguous() or tensor.is_neg():
                raise ValueError(f"the cache must be contiguous, and of shape {list(self.shape)}")
        if not 0 <= length <= self.shape[2] - more:
            raise ValueError(f"the cache has no room for {more} tokens after {length}")
        return False


class Cache:
    """What a `Decoder` has seen of a batch of sequences. `Decoder.new_cache` makes one.

    `length` is the number of tokens in each. `copy.deepcopy` gives a cache that goes its own way.
    """

    def __init__(
        self, batch: int, heads: Sequence[tuple[int, int | None]], width: int, dtype: torch.dtype
    ) -> None:
        """`heads` has each layer's number of key heads, and its window."""
        if dtype not in FLOAT_DTYPES or not (isinstance(batch, int) and batch > 0):
            raise ValueError(f"a cache needs a positive batch, and a dtype among {FLOAT_DTYPES}")
        self.batch, self.dtype, self.length = batch, dtype, 0
        self.form = tuple(heads), width
        self.layers = [
            LayerCache(torch.empty(2, batch, count, 0, width, dtype=dtype, device="cpu"), window)
            for count, window in heads
        ]

    def crop(self, length: int) -> None:
        """Forget all but the first `length` tokens. Raises if a sliding window has moved past."""
        if not (isinstance(length, int) and 0 <= length <= self.length):
            raise ValueError(f"length is {length!r}, but the cache holds {self.length} tokens")
        if any(
            layer.first > max(length - layer.window + 1, 0) for layer in self.layers if layer.window
        ):
            raise ValueError(f"a sliding window has moved past token {length}; use a new cache")
        self.length = length
