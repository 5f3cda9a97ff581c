"""What a task of a dense step does: update a part of a tensor, or sum the squares of gradients."""

from typing import Annotated, Any, NamedTuple

from ...codegen import (
    FLOAT64,
    LANES,
    Doubles,
    Format,
    Task,
    View,
    convert,
    elements,
    fill,
    inline,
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
def entries_of(line: Line, task: int) -> range:
    """The numbers of the entries that a task has a part of."""
    begin = task * line.task_elements
    return range(entry_at(line, begin), entry_at(line, begin + line.task_elements - 1) + 1)


@inline
def part_of(entry: Entry, line: Line, task: int) -> tuple[int, int]:
    """Where in a tensor a task starts and stops."""
    begin = task * line.task_elements - entry.start
    return max(begin, 0), min(begin + line.task_elements, entry.size)


class Part(NamedTuple):
    """The elements of one tensor from `first` to `stop`."""

    param: View
    grad: View
    entry: Entry  # for its state
    first: int
    stop: int
    numbers: Doubles  # as `batch.numbers` packs them


@specialised
def update_kernel(variant: Variant) -> Task:
    prepare, boundary, update_run = runs_of(variant)
    param_format, grad_format = variant.param, variant.grad

    def update(part: Part, _: int) -> None:
        if part.first < part.stop:
            entry, params = part.entry, pointer(elements(part.param), param_format)
            first, stop = boundary(entry, part.first), boundary(entry, part.stop)
            grads = pointer(elements(part.grad), grad_format)
            update_run(entry, grads, first, stop, prepare(entry, params, part.numbers))

    return update


class SquaresJob(NamedTuple):
    line: Line
    sums: Doubles  # one for each task


@specialised
def squares_kernel(format: Format) -> Task:
    """Sums of squared gradients, in float64, where no finite float32 can overflow."""

    def squares(job: SquaresJob, task: int) -> None:
        lanes = fill(0.0, FLOAT64)
        for number in entries_of(job.line, task):
            entry = job.line.entries[number]
            first, stop = part_of(entry, job.line, task)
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
