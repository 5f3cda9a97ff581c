"""The multi-tensor kernels. The tensors of a batch lie end to end on one line of elements, and a
task is a stretch of that line: part of a large tensor, or many small ones.
"""

from typing import Annotated, Any, NamedTuple

from ...codegen import (
    FLOAT64,
    LANES,
    Doubles,
    Format,
    Task,
    convert,
    exists,
    fill,
    inline,
    kernel,
    load,
    multiply_add,
    pointer,
    prefetch,
    specialised,
    total,
)
from .runs import AHEAD, Entry, Variant, runs_of


class Line(NamedTuple):
    entries: Annotated[Any, Entry]
    tensors: int
    task_elements: int


@inline
def entry_at(line: Line, position: int) -> int:
    """The last entry that starts at or before `position`."""
    low, high = 0, line.tensors
    while high - low > 1:
        middle = (low + high) // 2
        if line.entries[middle].start <= position:
            low = middle
        else:
            high = middle
    return low


@inline
def _entries_of(line: Line, task: int) -> range:
    """The numbers of the entries that a task has a part of."""
    begin = task * line.task_elements
    return range(entry_at(line, begin), entry_at(line, begin + line.task_elements - 1) + 1)


@inline
def _part_of(entry: Entry, line: Line, task: int) -> tuple[int, int]:
    """Where in a tensor a task starts and stops."""
    begin = task * line.task_elements - entry.start
    return max(begin, 0), min(begin + line.task_elements, entry.size)


class UpdateJob(NamedTuple):
    numbers: Doubles  # as `batch.numbers` packs them
    line: Line


@specialised
def update_kernel(variant: Variant) -> Task:
    prepare, boundary, update_run = runs_of(variant)
    grad_format = variant.grad

    def update(job: UpdateJob, task: int) -> None:
        for number in _entries_of(job.line, task):
            entry = job.line.entries[number]
            first, stop = _part_of(entry, job.line, task)
            if first < stop:
                first, stop = boundary(entry, first), boundary(entry, stop)
                grads = pointer(entry.grad, grad_format)
                update_run(entry, grads, first, stop, prepare(entry, job.numbers))

    return update


@kernel
def count_step(line: Line, _: int) -> None:
    for number in range(line.tensors):
        step = line.entries[number].step
        if exists(step):
            step[0] += 1


class SquaresJob(NamedTuple):
    line: Line
    sums: Doubles  # one for each task


@specialised
def squares_kernel(format: Format) -> Task:
    """Sums of squared gradients, in float64, where no finite float32 can overflow."""

    def squares(job: SquaresJob, task: int) -> None:
        lanes = fill(0.0, FLOAT64)
        for number in _entries_of(job.line, task):
            entry = job.line.entries[number]
            first, stop = _part_of(entry, job.line, task)
            count = stop - first
            # One stream cannot fill the memory bus, so read four parts of the stretch at once.
            part = (count + 4 * LANES - 1) // (4 * LANES) * LANES
            for i in range(0, part, LANES):
                four = fill(0.0, FLOAT64)
                for offset in (i, i + part, i + 2 * part, i + 3 * part):
                    grad = pointer(entry.grad, format) + (first + offset)
                    prefetch(grad + AHEAD)
                    g = convert(load(grad, count - offset), FLOAT64)
                    four = multiply_add(g, g, four)
                lanes += four
        job.sums[task] = total(lanes)

    return squares
