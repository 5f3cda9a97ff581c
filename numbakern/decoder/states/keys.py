"""The keys and values of a layer of attention."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ...runtime.tensors import FORMATS, check_storage
from ..cache import zeros
from ..kernels.decoding import decode_kernel
from ..kernels.heads import Heads, Shelf, shelve_kernel
from ..kernels.prompts import prompt_kernel

SPARE_TOKENS = 64  # and a quarter, are the least that a cache grows by, so copying costs little


class KeysAndValues:
    """Each is [batch, key heads, room, width], grows in place, and starts at token `first`.

    Where the values are the keys' last channels, `values` has no width.
    """

    is_overwritten = False

    def __init__(self, keys: Tensor, values: Tensor, heads: Heads, window: int | None) -> None:
        self.keys, self.values, self.heads, self.window, self.first = keys, values, heads, window, 0
        self.form: Hashable = keys.shape[1], heads, window
        self._end, self._addresses = keys.shape[2], (0, 0)
        self.needs_saving = window is not None

    @classmethod
    def empty(
        cls, batch: int, count: int, heads: Heads, dtype: torch.dtype, window: int | None = None
    ) -> "KeysAndValues":
        keys = torch.empty(batch, count, 0, heads.width, dtype=dtype, device="cpu")
        return cls(keys, keys[..., :0] if heads.values_from else keys, heads, window)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def grow(self, length: int, more: int) -> bool:
        """If it must, and say so. It then drops what no query sees any more."""
        if is_full := length + more > self._end:
            self.hold(self.span(self._oldest_seen(length), length), length, more)
        return is_full

    def reserve(self, length: int, more: int) -> bool:
        self.grow(length, more)
        if (addresses := (self.keys.data_ptr(), self.values.data_ptr())) == self._addresses:
            return False
        for tensor in (self.keys, self.values):  # which move when they are shared with a process
            check_storage("the cache", tensor)
        self._addresses = addresses
        return True

    def records(self) -> list[tuple[int, ...]]:
        (batch, heads, room, width), size = self.keys.shape, self.keys.itemsize
        format, starts = FORMATS[self.keys.dtype], (self.keys.data_ptr(), self.values.data_ptr())
        if values_from := self.heads.values_from:
            starts = starts[0], starts[0] + values_from * size
        attending = decode_kernel(format, self.heads), prompt_kernel(format, self.heads)
        kernels = shelve_kernel(format), *attending
        rest = room * width, *(kernel.address for kernel in kernels)
        return [
            Shelf(*(at + (row * heads * room - self.first) * width * size for at in starts), *rest)
            for row in range(batch)
        ]

    def _oldest_seen(self, length: int) -> int:
        """By the token that follows so many."""
        return max(length + 1 - self.window, 0) if self.window else 0

    def can_cut(self, length: int) -> bool:
        return self.first <= self._oldest_seen(length)

    def save(self, length: int) -> tuple[Tensor, ...]:
        seen = self.span(self._oldest_seen(length), length) if self.window else ()
        return tuple(part.clone() for part in seen)

    def restore(self, saved: tuple[Tensor, ...], length: int) -> None:
        self.hold(saved or self.span(self.first, self.first), length, 0)

    def separate(self, length: int) -> None:
        self.hold(self.span(self._oldest_seen(length), length), length, 0)

    def span(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        start = max(start, self.first)
        at, count = start - self.first, stop - start
        return self.keys.narrow(2, at, count), self.values.narrow(2, at, count)

    def hold(self, parts: tuple[Tensor, ...], length: int, more: int) -> None:
        """Start again from a copy of these keys and values, which end at token `length`."""
        (batch, heads, *_), held, dtype = self.keys.shape, parts[0].shape[2], self.keys.dtype
        if (
            held
            and parts[0].dtype != dtype
            and not all(p.to(dtype).isfinite().all() for p in parts)
        ):
            dtype = torch.float32
        room = held + max(more, held // 4 + SPARE_TOKENS)
        keys, values = (
            zeros((batch, heads, room, own.shape[3]), dtype) for own in (self.keys, self.values)
        )
        if held:
            keys[:, :, :held], values[:, :, :held] = (part.detach() for part in parts)
        self.keys, self.values = keys, values
        self.first, self._end, self._addresses = length - held, length - held + room, (0, 0)

    def widen(self) -> None:
        """To float32, once a value has turned up that float16 cannot hold."""
        with torch.inference_mode(False):
            self.keys, self.values = self.keys.float(), self.values.float()
