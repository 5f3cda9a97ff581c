"""Tensors that one launch updates, as the table that the kernels read."""

from array import array
from collections.abc import Sequence

import numpy as np

from ..runtime.threads import pool, threads
from .kernels import (
    Line,
    Row,
    SquaresJob,
    StepJob,
    UpdateJob,
    Variant,
    squares_kernel,
    step_kernel,
    update_kernel,
)

ALIGNMENT = 64  # of a tensor's start and a task's, so that only a tensor's end is a part vector
TASKS_PER_THREAD = 16  # so that a thread that falls behind costs the others little
MIN_TASK_ELEMENTS = 1 << 12
MAX_TASK_ELEMENTS = 1 << 18
NORM_TASK_ELEMENTS = 1 << 17  # fixed, so that the norm has the same bits at any thread count
_BYTES_PER_ELEMENT = 8  # roughly, for deciding whether to wake the pool
_ROW = np.dtype([(name, np.int64) for name in Row._fields])


class Batch:
    def __init__(self, variant: Variant, rows: Sequence[Row]) -> None:
        self.variant = variant
        self.table = np.array(rows, _ROW)
        lengths = -(-self.table["size"] // ALIGNMENT) * ALIGNMENT
        self.table["start"] = np.cumsum(lengths) - lengths
        self.length = int(lengths.sum())
        self._address = self.table.ctypes.data
        self._update = update_kernel(variant).address  # compiles, before anything is changed
        self._bind()

    def _line(self, task_elements: int) -> tuple[Line, int, int]:
        line = Line(self._address, len(self.table), task_elements)
        return line, -(-self.length // task_elements), pool(self.length * _BYTES_PER_ELEMENT)

    def _bind(self) -> None:
        share = self.length // (TASKS_PER_THREAD * threads()) // ALIGNMENT * ALIGNMENT
        line, tasks, on = self._line(min(max(share, MIN_TASK_ELEMENTS), MAX_TASK_ELEMENTS))
        job = StepJob(UpdateJob(0, line), self._update, tasks, on)
        self._step, self._threads = step_kernel.bind(job, open_fields=1), threads()

    def update(self, numbers: "array[float]") -> None:
        """Take a step with `numbers`, which are those of an `UpdateJob`."""
        if self._threads != threads():
            self._bind()
        self._step(numbers.buffer_info()[0])

    def sum_of_squared_grads(self) -> float:
        line, tasks, on = self._line(NORM_TASK_ELEMENTS)
        sums = np.empty(tasks)
        squares_kernel(self.variant.grad)(SquaresJob(line, sums.ctypes.data), tasks, on)
        return sum(sums.tolist(), 0.0)
