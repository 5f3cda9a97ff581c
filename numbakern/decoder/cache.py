"""What a decoder remembers of a sequence: a state for each block that has one."""

import copy
from collections.abc import Hashable
from math import prod
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..runtime.scratch import aligned_bytes


def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """From numpy, which asks for huge pages, and touches none before it is written to."""
    with torch.inference_mode(False):
        memory = aligned_bytes(prod(shape) * dtype.itemsize, np.zeros)
        return torch.from_numpy(memory.view(f"i{dtype.itemsize}").reshape(shape)).view(dtype)


class State(Protocol):
    """One block's. The cache counts the tokens, and passes that count as `length`."""

    is_overwritten: bool  # whether a step changes what it holds, and does not only add to that
    needs_saving: bool  # whether it ever loses what it takes to go back

    @property
    def form(self) -> Hashable:
        """Equal for states that suit the same block."""

    @property
    def nbytes(self) -> int: ...

    def reserve(self, length: int, more: int) -> bool:
        """Get ready for `more` tokens, and say whether `records` have changed."""

    def records(self) -> list[tuple[int, ...]]:
        """What the kernels are told, for each sequence of the batch."""

    def can_cut(self, length: int) -> bool:
        """Whether it holds all that it did when it had seen only so many tokens."""

    def save(self, length: int) -> tuple[Tensor, ...]:
        """A copy of what it may have lost by the time that it is to go back here."""

    def restore(self, saved: tuple[Tensor, ...], length: int) -> None: ...

    def separate(self, length: int) -> None:
        """As a shallow copy, take memory of its own for what it holds of so many tokens."""


class Cache:
    """What a `Decoder` has seen of a sequence, or of a batch. `Decoder.new_cache` makes one.

    `length` is the number of tokens in each. `copy.deepcopy` gives a cache that goes its own way.
    """

    def __init__(self, batch: int, states: list[State]) -> None:
        self.batch, self.states, self.length = batch, states, 0
        self.form = tuple(state.form for state in states)
        self.is_overwritten = any(state.is_overwritten for state in states)
        self.needs_saving = any(state.needs_saving for state in states)
        self.is_torn = False  # whether a step that overwrites has been interrupted
        # Only for rotary positions that depend on the length: which it has, and what to read again.
        self.is_long, self.ids = False, np.empty((batch, 0), np.int64)
        self._saved: dict[int, list[tuple[Tensor, ...]]] = {}  # by length
        self._table: np.ndarray | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_table": None}  # which holds addresses

    @property
    def nbytes(self) -> int:
        saved = (part for states in self._saved.values() for parts in states for part in parts)
        return sum(state.nbytes for state in self.states) + sum(part.nbytes for part in saved)

    def reserve(self, more: int) -> np.ndarray:
        """Make room, and return each sequence's records of all states, [batch, words]."""
        table, self._table = self._table, None
        if any([state.reserve(self.length, more) for state in self.states]) or table is None:  # noqa: C419
            table = self._records()
        self._table = table
        return table

    def refresh(self) -> None:
        """Within a step, after a state has moved."""
        assert self._table is not None
        self._table[:] = self._records()

    def _records(self) -> np.ndarray:
        records = [state.records() for state in self.states]
        rows = [[word for own in records for word in own[row]] for row in range(self.batch)]
        return np.array(rows, np.int64)

    def save(self) -> None:
        """Let `crop` come back to this length, even once a window or a recurrence has moved on."""
        if self.needs_saving and not self.is_torn and self.length not in self._saved:
            self._saved[self.length] = [state.save(self.length) for state in self.states]

    def rest(self) -> None:
        """Its answer has ended. A stand-in for a cache may hold more than memory until then."""

    @property
    def saved(self) -> list[int]:
        """The lengths for which `save` has had to keep something."""
        return sorted(self._saved)

    def drop(self, length: int) -> None:
        """Free what was saved for one of those."""
        del self._saved[length]

    def nearest(self, length: int) -> int:
        """The greatest length up to this one that it can be cropped to."""
        if length == self.length and not self.is_torn:
            return length
        if length <= self.length and all(state.can_cut(length) for state in self.states):
            return length
        return max((saved for saved in self._saved if saved <= length), default=0)

    def crop(self, length: int) -> None:
        """Forget all but the first `length` tokens. Raises ValueError if it cannot go back."""
        if not (isinstance(length, int) and 0 <= length <= self.length):
            raise ValueError(f"length is {length!r}, but the cache holds {self.length} tokens")
        if self.nearest(length) != length:
            raise ValueError(
                f"a recurrence or a sliding window has moved past token {length}; call save() when "
                "the cache has that length, or use a new cache"
            )
        if length < self.length or self.is_torn:
            self.is_torn, self._table = True, None
            for number, state in enumerate(self.states):
                if not state.can_cut(length):
                    state.restore(self._saved[length][number] if length else (), length)
        self._saved = {saved: parts for saved, parts in self._saved.items() if saved <= length}
        self.length, self.is_torn = length, False

    def fork(self, length: int) -> "Cache":
        """A cropped copy. The two share what was saved, which nothing writes to."""
        other = copy.copy(self)
        other.states = [*map(copy.copy, self.states)]
        other.crop(length)
        for state in other.states:
            state.separate(length)
        return other
