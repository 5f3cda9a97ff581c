"""Tensors that one call updates, as the table that the kernels read."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numba.extending import register_jitable

from ...codegen import table
from ...runtime.threads import threads
from ...runtime.views import NO_INTEGERS
from ..loops import Dense, fused_step, sum_squares
from ..options import Group, average_weight
from .kernels import squares_kernel, update_kernel
from .runs import Entry, Variant

ALIGNMENT = 64  # of a tensor's start and a task's, so that only a tensor's end is a part vector
TASKS_PER_THREAD = 16  # so that a thread that falls behind costs the others little
MIN_TASK_ELEMENTS = 1 << 12
MAX_TASK_ELEMENTS = 1 << 18
NORM_TASK_ELEMENTS = 1 << 17  # fixed, so that the norm has the same bits at any thread count
_ENTRY = np.dtype([(name, np.int64) for name in Entry._fields])

Numbers = np.ndarray


def numbers(group: Group, hyperparameters: list[float], clip: float) -> Numbers:
    """What the kernels are told, for one group and one step."""
    grad_scale = -clip if group.get("maximize") else clip
    return np.array([grad_scale, average_weight(group), *hyperparameters], np.float64)


def dense_plan(variant: Variant, length: int) -> Dense:
    return Dense(
        update=update_kernel(variant).address,
        param_bytes=variant.param.size,
        grad_bytes=variant.grad.size,
        length=length,
        task_elements=task_elements(length, threads()),
    )


@register_jitable
def task_elements(length: int, threads: int) -> int:
    share = length // (TASKS_PER_THREAD * threads) // ALIGNMENT * ALIGNMENT
    return min(max(share, MIN_TASK_ELEMENTS), MAX_TASK_ELEMENTS)


@cache
def compile_for(variant: Variant) -> None:
    """Now, so that it cannot fail or be interrupted half way through a step."""
    fused_step(NO_INTEGERS, np.empty(0), table(dense_plan(variant, 0)))


class Entries:
    """The records of some parameters in memory. Each of `entries` has a list for its `slots`."""

    def __init__(self, variant: Variant, entries: Sequence[Entry]) -> None:
        self.variant = variant
        self._slots = np.array([entry.slots or [0] for entry in entries], np.int64)
        self.table = np.array([entry._replace(slots=0) for entry in entries], _ENTRY)
        places = np.arange(len(entries)) * self._slots.strides[0]
        self.table["slots"] = self._slots.ctypes.data + places
        self._steps = self.table["step"].copy()
        self._words = self.table.view(np.int64)


class Batch(Entries):
    def __init__(self, variant: Variant, entries: Sequence[Entry]) -> None:
        super().__init__(variant, entries)
        self._sizes = self.table["size"].copy()
        self.length = self._line_up()
        compile_for(variant)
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
        self._plan, self._threads = table(dense_plan(self.variant, self.length)), threads()

    def update(self, numbers: Numbers) -> None:
        if self._threads != threads():
            self._share_out()
        fused_step(self._words, numbers, self._plan)

    def sum_of_squared_grads(self) -> float:
        squares = squares_kernel(self.variant.grad).address
        sums = np.empty(-(-self.length // NORM_TASK_ELEMENTS))
        sum_squares(self._words, squares, self.length, NORM_TASK_ELEMENTS, sums)
        return sum(sums.tolist(), 0.0)
