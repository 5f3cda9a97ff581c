"""The optimizers' parallel loops, for any rule and any number formats.

The tensors of a batch lie end to end on one *line* of elements, and a task is a stretch of that
line: part of a large tensor, or many small ones. The maths is in `rules/`, compiled apart.
"""

from typing import NamedTuple

import numpy as np
from numba import carray, njit, prange

from ..codegen import (
    INT64,
    Table,
    elements,
    exists,
    hold_team,
    inline,
    keep_failure,
    records_in,
    run,
    stack,
    threaded,
    void,
)
from ..codegen.records import words_in
from .sparse.grouping import GroupJob, Lookups
from .sparse.kernels import RowsJob
from .step.kernels import Line, Part, SquaresJob, entries_of, part_of
from .step.runs import Entry

_BYTES_PER_ELEMENT = 8  # roughly, for deciding whether to wake other threads
ENTRY_WORDS = words_in(Entry)
_BUCKET_BYTES = 1 << 15  # a guess at a sparse task's work, by which two of them do


class Dense(NamedTuple):
    """The plan of a dense step."""

    update: int  # the address of `update_kernel`, for a rule and its formats
    param_bytes: int  # of an element
    grad_bytes: int
    length: int  # of the line
    task_elements: int


@inline
def _line(tensors: Table, task_elements: int) -> Line:
    return Line(records_in(tensors, Entry), len(tensors) // ENTRY_WORDS, task_elements)


@inline
def _count_step(line: Line) -> None:
    """In the same call as the update, so that Ctrl-C cannot come between them."""
    for number in range(line.tensors):
        step = line.entries[number].step
        if exists(step):
            step[0] += 1


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def fused_step(tensors: Table, numbers: np.ndarray, plan: Table) -> None:
    """One step of an optimizer on all `tensors`, each an `Entry`. `numbers` are hyperparameters.

    In Python, a small tensor's view would cost more than its update, so the views are made here.
    """
    dense = records_in(plan, Dense)[0]
    hold_team(dense.length * _BYTES_PER_ELEMENT)
    line = _line(tensors, dense.task_elements)
    for task in prange(-(-dense.length // dense.task_elements)):
        for number in entries_of(line, task):
            tensor = line.entries[number]
            param = carray(void(tensor.param), tensor.size * dense.param_bytes, np.int8)
            grad = carray(void(tensor.grad), tensor.size * dense.grad_bytes, np.int8)
            first, stop = part_of(tensor, line, task)
            run(dense.update, Part(param, grad, tensor, first, stop, elements(numbers)), task)
    _count_step(line)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def sum_squares(
    tensors: Table, squares: int, length: int, task_elements: int, sums: np.ndarray
) -> None:
    """Fill `sums` with the sum of the squared gradients in each task's stretch of the line."""
    hold_team(length * _BYTES_PER_ELEMENT)
    job = SquaresJob(_line(tensors, task_elements), elements(sums))
    for task in prange(len(sums)):
        run(squares, job, task)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def group_lookups(tensors: Table, lookups: Table, split: int, group: int, tasks: int) -> int:
    """Bring together each row's lookups. Returns 0, or 1 more than a table with a bad index."""
    hold_team(tasks * _BUCKET_BYTES // 2)
    job, failure = GroupJob(_line(tensors, 1), records_in(lookups, Lookups)), stack(INT64, 1)
    failure[0] = 0
    for chunk in prange(tasks):
        keep_failure(failure, run(split, job, chunk))
    if failure[0]:
        return failure[0]
    for bucket in prange(tasks):
        run(group, job, bucket)
    return 0


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def on_rows(
    tensors: Table, lookups: Table, kernel: int, tasks: int, numbers: np.ndarray, is_step: bool
) -> None:
    """Update the rows that grouped lookups name, or sum the squares of their gradients."""
    hold_team(tasks * _BUCKET_BYTES)
    line = _line(tensors, 1)
    job = RowsJob(GroupJob(line, records_in(lookups, Lookups)), elements(numbers))
    for bucket in prange(tasks):
        run(kernel, job, bucket)
    if is_step:
        _count_step(line)
