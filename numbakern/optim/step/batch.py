"""Tensors that one program updates, as the table that the kernels read."""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from ...runtime.program import Program, Runner
from ...runtime.threads import threads
from ..options import Group, average_weight
from .kernels import Line, SquaresJob, UpdateJob, count_step, squares_kernel, update_kernel
from .runs import Entry, Variant

ALIGNMENT = 64  # of a tensor's start and a task's, so that only a tensor's end is a part vector
TASKS_PER_THREAD = 16  # so that a thread that falls behind costs the others little
MIN_TASK_ELEMENTS = 1 << 12
MAX_TASK_ELEMENTS = 1 << 18
NORM_TASK_ELEMENTS = 1 << 17  # fixed, so that the norm has the same bits at any thread count
_BYTES_PER_ELEMENT = 8  # roughly, for deciding whether to wake the pool
_ENTRY = np.dtype([(name, np.int64) for name in Entry._fields])

Numbers: TypeAlias = "array[float]"


def numbers(group: Group, hyperparameters: list[float], clip: float) -> Numbers:
    """What an update's job points to, for one group and one step."""
    grad_scale = -clip if group.get("maximize") else clip
    return array("d", [grad_scale, average_weight(group), *hyperparameters])


def compile_for(variant: Variant) -> None:
    """Now, so that it cannot fail or be interrupted half way through a step."""
    _update_program(variant, Line(entries=0, tensors=0, task_elements=1), MAX_TASK_ELEMENTS)


def _update_program(variant: Variant, line: Line, length: int) -> Runner:
    """It updates and counts the step in one call, which Ctrl-C cannot come between."""
    program = Program()
    job = UpdateJob(numbers=program.arguments(1)[0], line=line)
    program.add(update_kernel(variant), job, -(-length // line.task_elements))
    program.add(count_step, line, 1)
    return program.finish(length * _BYTES_PER_ELEMENT)


class Entries:
    """The records of some parameters in memory. Each of `entries` has a list for its `slots`."""

    def __init__(self, variant: Variant, entries: Sequence[Entry]) -> None:
        self.variant = variant
        self._slots = np.array([entry.slots or [0] for entry in entries], np.int64)
        self.table = np.array([entry._replace(slots=0) for entry in entries], _ENTRY)
        places = np.arange(len(entries)) * self._slots.strides[0]
        self.table["slots"] = self._slots.ctypes.data + places
        self._steps = self.table["step"].copy()

    def _line(self, task_elements: int) -> Line:
        address = self.table.ctypes.data
        return Line(entries=address, tensors=len(self.table), task_elements=task_elements)


class Batch(Entries):
    def __init__(self, variant: Variant, entries: Sequence[Entry]) -> None:
        super().__init__(variant, entries)
        self._sizes = self.table["size"].copy()
        self.length = self._line_up()
        self._squares: tuple[Runner, np.ndarray] | None = None
        self._share_out()

    def _line_up(self) -> int:
        lengths = -(-self.table["size"] // ALIGNMENT) * ALIGNMENT
        self.table["start"] = np.cumsum(lengths) - lengths
        return int(lengths.sum())

    def select(self, is_active: np.ndarray) -> None:
        """Empty the other entries. These close up, so that they are summed as they are alone."""
        self.table["size"], self.table["step"] = self._sizes * is_active, self._steps * is_active
        self._line_up()

    def _share_out(self) -> None:
        share = self.length // (TASKS_PER_THREAD * threads()) // ALIGNMENT * ALIGNMENT
        line = self._line(min(max(share, MIN_TASK_ELEMENTS), MAX_TASK_ELEMENTS))
        self._update, self._threads = _update_program(self.variant, line, self.length), threads()

    def update(self, numbers: Numbers) -> None:
        if self._threads != threads():
            self._share_out()
        self._update(numbers.buffer_info()[0])

    def sum_of_squared_grads(self) -> float:
        if self._squares is None:
            program, sums = Program(), np.empty(-(-self.length // NORM_TASK_ELEMENTS))
            job = SquaresJob(line=self._line(NORM_TASK_ELEMENTS), sums=sums.ctypes.data)
            program.add(squares_kernel(self.variant.grad), job, len(sums))
            self._squares = program.finish(self.length * _BYTES_PER_ELEMENT), sums
        run, sums = self._squares
        run()
        return sum(sums.tolist(), 0.0)
