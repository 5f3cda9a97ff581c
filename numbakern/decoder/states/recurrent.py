"""A state of fixed size, which each token overwrites."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ...codegen import FLOAT32, Singles, inline, pointer
from ...runtime.tensors import check_storage
from ..cache import zeros
from ..planning import Planner
from ..step import Sequence


class _Record(NamedTuple):
    address: int


def next_state(planner: Planner) -> int:
    """The word at which sequences have the next state, which is a `Recurrent`."""
    return planner.state(_Record)[1]


@inline
def state_at(sequence: Sequence, word: int) -> Singles:
    return pointer(sequence.states[word], FLOAT32)


class Recurrent:
    """`values` is [batch, ...], and starts as zeros. A subclass says what they are."""

    is_overwritten = needs_saving = True

    def __init__(self, batch: int, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        self.values, self._address = zeros((batch, *shape), dtype), 0
        self.form: Hashable = type(self).__name__, shape

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def reserve(self, length: int, more: int) -> bool:
        if has_moved := self.values.data_ptr() != self._address:
            check_storage("the cache", self.values)
            self._address = self.values.data_ptr()
        return has_moved

    def records(self) -> list[tuple[int, ...]]:
        return [_Record(own.data_ptr()) for own in self.values]

    def can_cut(self, length: int) -> bool:
        return False

    def save(self, length: int) -> tuple[Tensor, ...]:
        return (self.values.clone(),)

    def restore(self, saved: tuple[Tensor, ...], length: int) -> None:
        self.values = zeros(tuple(self.values.shape), self.values.dtype)
        if saved:
            self.values.copy_(saved[0])

    def separate(self, length: int) -> None:
        self.restore((self.values,), length)
