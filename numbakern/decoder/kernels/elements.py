"""Work on rows that needs no sum: formulas of one or two operands, gathering, and masking."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...codegen import (
    LANES,
    Floats,
    Integers,
    Singles,
    Task,
    Typed,
    Vector,
    copy,
    exists,
    inline,
    kernel,
    load,
    sigmoid,
    specialised,
    store,
)
from ..planning import Planner, Room
from ..step import Sequences, is_hidden, sequence_of

TASK_ELEMENTS = 2048
Formula = Callable[[Vector, Vector, float], Vector]


@inline
def added(x: Vector, other: Vector, gain: float) -> Vector:
    return (x + other) * gain


@inline
def multiplied(x: Vector, other: Vector, gain: float) -> Vector:
    return x * other * gain


@inline
def gated(x: Vector, gate: Vector, gain: float) -> Vector:
    return x * sigmoid(gate * gain) * gain


@inline
def capped(x: Vector, _: Vector, cap: float) -> Vector:
    """cap * tanh(x / cap)"""
    return (2.0 * sigmoid(x * (2.0 / cap)) - 1.0) * cap


class FormulaJob(NamedTuple):
    x: Floats  # overwritten with the result
    other: Floats
    constant: float
    size: int


@specialised
def formula_kernel(formula: Formula) -> Task:
    def apply_formula(job: FormulaJob, task: int) -> None:
        stop = min((task + 1) * TASK_ELEMENTS, job.size)
        for i in range(task * TASK_ELEMENTS, stop, LANES):
            x, other = load(job.x + i, stop - i), load(job.other + i, stop - i)
            store(job.x + i, formula(x, other, job.constant), stop - i)

    return apply_formula


def apply(
    planner: Planner, formula: Formula, x: Room, other: Room, size: int, constant: float = 1.0
) -> None:
    """Plan x = formula(x, other, constant), for `size` elements."""
    job = FormulaJob(planner.floats(x), planner.floats(other), constant, size)
    planner.each(formula_kernel(formula), job, -(-size // TASK_ELEMENTS))


class Runs(NamedTuple):
    """Where the runs of some rows lie, in floats."""

    start: Singles
    row_stride: int
    places: Integers  # of each run, from its row's start


class GatherJob(NamedTuple):
    source: Runs
    out: Runs
    runs: int  # in a row, which is a task
    width: int  # of a run
    bias: Floats  # for a whole row of `out`, or null


@kernel
def gather_kernel(job: GatherJob, row: int) -> None:
    source = job.source.start + row * job.source.row_stride
    out = job.out.start + row * job.out.row_stride
    if job.width == 1:
        for i in range(job.runs):
            out[job.out.places[i]] = source[job.source.places[i]]
    else:
        for i in range(job.runs):
            run, target = source + job.source.places[i], out + job.out.places[i]
            for k in range(0, job.width, LANES):
                store(target + k, load(run + k, job.width - k), job.width - k)
    for k in range(0, job.out.row_stride if exists(job.bias) else 0, LANES):
        left = job.out.row_stride - k
        store(out + k, load(out + k, left) + load(job.bias + k, left), left)


def runs(
    planner: Planner, start: Room, row_stride: int, places: Sequence[int] | np.ndarray
) -> Runs:
    return Runs(start, row_stride, planner.keep(np.array(places, np.int64)))


def copy_runs(planner: Planner, source: Runs, out: Runs, count: int, width: int) -> None:
    planner.each(gather_kernel, GatherJob(source, out, count, width, Typed()), planner.rows)


def gather(
    planner: Planner, x: Room, width: int, order: np.ndarray, out: Room, bias: Typed
) -> None:
    """Plan out = x[:, order] + bias, for x [rows, width]. Neighbours are copied together."""
    breaks = np.flatnonzero(np.diff(order) != 1) + 1
    run = int(np.gcd.reduce(breaks, initial=len(order)))
    source = runs(planner, x, width, order[::run])
    target = runs(planner, out, len(order), np.arange(0, len(order), run))
    planner.each(
        gather_kernel, GatherJob(source, target, len(order) // run, run, bias), planner.rows
    )


class PickJob(NamedTuple):
    x: Singles
    numbers: Integers
    out: Singles
    width: int


@kernel
def pick_kernel(job: PickJob, row: int) -> None:
    copy(job.out + row * job.width, job.x + job.numbers[row] * job.width, job.width)


def picked(planner: Planner, x: Room, width: int, numbers: Room) -> Room:
    """x[numbers], for numbers that are known only when the step runs."""
    planner.each(pick_kernel, PickJob(x, numbers, out := planner.room(width), width), planner.rows)
    return out


class MaskJob(NamedTuple):
    x: Singles
    out: Singles
    width: int
    sequences: Sequences


@kernel
def mask_kernel(job: MaskJob, row: int) -> None:
    sequence = job.sequences.each[sequence_of(job.sequences, row)]
    kept = 0 if is_hidden(sequence, row - sequence.first_row) else job.width
    for k in range(job.width):
        job.out[row * job.width + k] = job.x[row * job.width + k] if k < kept else 0.0


def masked(planner: Planner, x: Room, width: int) -> Room:
    """x with zeros for hidden tokens. That is how a recurrence passes over padding."""
    if not planner.shape.has_mask:
        return x
    job = MaskJob(x, out := planner.room(width), width, planner.sequences)
    planner.each(mask_kernel, job, planner.rows)
    return out
