"""Parameters with sparse gradients that one program updates."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...codegen import Kernel
from ...runtime.program import Program, Runner
from ...runtime.scratch import aligned, aligned_bytes
from ..step.batch import Entries, Numbers
from ..step.kernels import count_step
from ..step.runs import Entry, Variant
from .gradients import Rows
from .grouping import MAX_PARTS, GroupJob, Lookups, group, split, words_for
from .kernels import RowsJob, padded, row_squares_kernel, rows_kernel

PART_LOOKUPS = 2048  # so that a bucket's lists stay in the nearest caches
SPARE_ROOM = 1.25  # since the number of lookups varies from step to step
_TASK_BYTES = 1 << 15  # a guess at a task's work, by which two of them wake the pool


class _Programs(NamedTuple):
    group: Runner
    update: Runner


class Tables(Entries):
    """`take` checks and groups one step's gradients, and the other methods then use them."""

    def __init__(self, variant: Variant, entries: Sequence[Entry]) -> None:
        super().__init__(variant, entries)
        self._shapes = [(e.size // max(e.width, 1), e.width) for e in entries]
        self._lookups = np.zeros((len(entries), len(Lookups._fields)), np.int64)
        self._job = GroupJob(line=self._line(1), lookups=self._lookups.ctypes.data)
        self._room, self._room_address = aligned_bytes(0), 0
        self._programs: dict[int, _Programs] = {}  # by the number of tasks
        self._norms: dict[int, Runner] = {}
        self._held: Sequence[Rows | None] = ()
        self._tasks = 0

    def _on_rows(self, kernel: Kernel, counts_step: bool) -> Runner:
        program = Program()
        program.add(kernel, RowsJob(self._job, program.arguments(1)[0]), self._tasks)
        if counts_step:
            program.add(count_step, self._job.line, 1)
        return program.finish(self._tasks * _TASK_BYTES)

    def _build(self) -> _Programs:
        program = Program()
        program.add(split, self._job, self._tasks)
        program.add(group, self._job, self._tasks)
        update = self._on_rows(rows_kernel(self.variant), counts_step=True)
        return _Programs(program.finish(self._tasks * _TASK_BYTES // 2), update)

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
        if tasks not in self._programs:
            self._programs[tasks] = self._build()
        failure = self._programs[tasks].group()
        return failure - 1 if failure else None

    def release(self) -> None:
        self._held = ()

    def update(self, numbers: Numbers) -> None:
        self._programs[self._tasks].update(numbers.buffer_info()[0])

    def sum_of_squared_grads(self) -> float:
        if self._tasks not in self._norms:
            kernel = row_squares_kernel(self.variant.grad, self.variant.maths)
            self._norms[self._tasks] = self._on_rows(kernel, counts_step=False)
        sums = np.empty(self._tasks)
        self._norms[self._tasks](sums.ctypes.data)
        return sum(sums.tolist(), 0.0)


def compile_for_tables(variant: Variant) -> None:
    """Now, so that it cannot fail or be interrupted half way through a step."""
    entry = Entry._make([0] * len(Entry._fields))
    Tables(variant, [entry]).take([None])
