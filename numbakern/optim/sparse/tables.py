"""Parameters with sparse gradients that one call updates."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ...runtime.scratch import aligned, aligned_bytes
from ...runtime.views import NO_INTEGERS
from ..loops import group_lookups, on_rows
from ..step.batch import Entries, Numbers
from ..step.runs import Entry, Variant
from .gradients import Rows
from .grouping import MAX_PARTS, Lookups, group, split, words_for
from .kernels import padded, row_squares_kernel, rows_kernel

PART_LOOKUPS = 2048  # so that a bucket's lists stay in the nearest caches
SPARE_ROOM = 1.25  # since the number of lookups varies from step to step


class Tables(Entries):
    """`take` checks and groups one step's gradients, and the other methods then use them."""

    def __init__(self, variant: Variant, entries: Sequence[Entry]) -> None:
        super().__init__(variant, entries)
        self._shapes = [(e.size // max(e.width, 1), e.width) for e in entries]
        self._lookups = np.zeros((len(entries), len(Lookups._fields)), np.int64)
        self._room, self._room_address = aligned_bytes(0), 0
        self._held: Sequence[Rows | None] = ()
        self._tasks, self._tables = 0, (self._words, self._lookups.reshape(-1))
        compile_for_tables(variant)
        self._update = rows_kernel(variant).address

    def take(self, grads: Sequence[Rows | None]) -> int | None:
        """Returns the place of a gradient that has an index out of range, if there is one."""
        records, starts, tasks, size = [], [], 0, 0
        for grad, (rows, width) in zip(grads, self._shapes, strict=True):
            count = len(grad.values) if grad and width else 0
            # A function of the count alone, so that a norm is summed in the same order anywhere.
            parts = min(1 << (count // PART_LOOKUPS).bit_length() >> 1 or 1, MAX_PARTS)
            sums = size + aligned(8 * words_for(count, parts))
            addresses = (grad.indices.data_ptr(), grad.values.data_ptr()) if grad else (0, 0)
            records.append(Lookups(*addresses, count, rows, parts, room=size, sums=sums))
            starts.append(tasks)
            tasks, size = tasks + parts, sums + parts * padded(width) * self.variant.maths.size
        if not size <= len(self._room) <= 8 * size:
            self._room = aligned_bytes(int(size * SPARE_ROOM))
            self._room_address = self._room.ctypes.data
        self._held, self._tasks = grads, tasks
        self._lookups[:] = np.array(records)
        self._lookups[:, -2:] += self._room_address
        self.table["start"] = starts
        self.table["step"] = self._steps * [grad is not None for grad in grads]
        failure = group_lookups(*self._tables, split.address, group.address, tasks)
        return failure - 1 if failure else None

    def release(self) -> None:
        self._held = ()

    def update(self, numbers: Numbers) -> None:
        on_rows(*self._tables, self._update, self._tasks, numbers, True)

    def sum_of_squared_grads(self) -> float:
        kernel = row_squares_kernel(self.variant.grad, self.variant.maths)
        sums = np.empty(self._tasks)
        on_rows(*self._tables, kernel.address, self._tasks, sums, False)
        return sum(sums.tolist(), 0.0)


@cache
def compile_for_tables(variant: Variant) -> None:
    """Now, so that it cannot fail or be interrupted half way through a step."""
    group_lookups(NO_INTEGERS, NO_INTEGERS, split.address, group.address, 0)
    on_rows(NO_INTEGERS, NO_INTEGERS, rows_kernel(variant).address, 0, np.empty(0), True)
