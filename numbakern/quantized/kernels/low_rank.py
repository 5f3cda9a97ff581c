"""A low-rank term beside a matrix, `out += x @ a.T @ b`, and its factors' gradients, in float32.

    narrow:  thin[slot, j]        = sum(wide[row, k] * a[matrix, j, k] for k)
    widen:   out[slot, k]        += sum(thin[slot, j] * b[matrix, j, k] for j)
    outer:   grad[matrix, j, k]  += sum(thin[slot, j] * wide[row, k] for slot at matrix)

Both factors have their long side in a row, so the backward pass is the first two kernels with
`a` and `b` exchanged.
"""

from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    LANES,
    Floats,
    Integers,
    Pointer,
    Singles,
    across,
    broadcast,
    down,
    exists,
    fill,
    inline,
    kernel,
    load,
    multiply_add,
    repeat,
    stack,
    store,
    totals,
)
from .products import Slots

# Each tile has eight sums, which keep two multipliers busy and fit every CPU's registers.
RANKS, TOKENS, SUMS = 4, 2, 8
WIDTH = 4 * LANES
TASK_CHANNELS = 256  # of `outer`


class Factor(NamedTuple):
    """[matrices, rank, width], with strides in elements."""

    values: Singles
    matrix_stride: int
    row_stride: int
    rank: int
    width: int


class Rows(NamedTuple):
    values: Floats
    stride: int


class LowRankJob(NamedTuple):
    factor: Factor
    slots: Slots
    thin: Singles  # [slots, rank]
    wide: Rows  # read at each slot's input row, or written at its own
    ends: Integers  # for `outer`: where each matrix's slots stop


@inline
def _input_row(job: LowRankJob, slot: int) -> int:
    return job.slots.tokens[slot] if exists(job.slots.tokens) else slot


@inline
def _matrix(factor: Factor, number: int) -> Pointer:
    return factor.values + number * factor.matrix_stride


@kernel
def narrow_kernel(job: LowRankJob, task: int) -> None:
    """A task is one batch."""
    batch, a, found = job.slots.batches[task], job.factor, stack(FLOAT32, SUMS)
    stop = batch.first_slot + batch.tokens
    for slot in range(batch.first_slot, stop, TOKENS):
        first, second = _input_row(job, slot), _input_row(job, min(slot + 1, stop - 1))
        start = job.wide.values + first * job.wide.stride
        x = across(start, (second - first) * job.wide.stride, TOKENS, TOKENS)
        for j in range(0, a.rank, RANKS):
            top = _matrix(a, batch.matrix) + j * a.row_stride
            rows = down(top, a.row_stride, a.rank - 1 - j, RANKS)
            sums = repeat(fill(0.0, FLOAT32), RANKS, TOKENS)
            for k in range(0, a.width, LANES):
                sums = multiply_add(load(rows + k, a.width - k), load(x + k, a.width - k), sums)
            store(found, totals(sums))
            for token in range(min(stop - slot, TOKENS)):
                values = load(found + token * RANKS, None, RANKS)
                store(job.thin + ((slot + token) * a.rank + j), values, a.rank - j)


@kernel
def widen_kernel(job: LowRankJob, task: int) -> None:
    """A task is one batch."""
    batch, b = job.slots.batches[task], job.factor
    rows = _matrix(b, batch.matrix)
    for slot in range(batch.first_slot, batch.first_slot + batch.tokens):
        out, thin = job.wide.values + slot * job.wide.stride, job.thin + slot * b.rank
        for k in range(0, b.width, WIDTH):
            sums = fill(0.0, FLOAT32, WIDTH)
            for j in range(b.rank):
                row = load(rows + (j * b.row_stride + k), b.width - k, WIDTH)
                sums = multiply_add(row, thin[j], sums)
            store(out + k, load(out + k, b.width - k, WIDTH) + sums, b.width - k)


@kernel
def outer_kernel(job: LowRankJob, task: int) -> None:
    """A task is some channels of one matrix, whose slots it adds in order."""
    grad = job.factor
    matrix, part = divmod(task, (grad.width + TASK_CHANNELS - 1) // TASK_CHANNELS)
    first, stop = job.ends[matrix - 1] if matrix else 0, job.ends[matrix]
    for k in range(part * TASK_CHANNELS, min((part + 1) * TASK_CHANNELS, grad.width), LANES):
        for j in range(0, grad.rank, SUMS):
            top, last = _matrix(grad, matrix) + (j * grad.row_stride + k), grad.rank - 1 - j
            out, thin = down(top, grad.row_stride, last, SUMS), down(job.thin + j, 1, last, SUMS)
            sums = load(out, grad.width - k)
            for slot in range(first, stop):
                wide = job.wide.values + (_input_row(job, slot) * job.wide.stride + k)
                sums = multiply_add(
                    broadcast(thin + slot * grad.rank), load(wide, grad.width - k), sums
                )
            store(out, sums, grad.width - k)
