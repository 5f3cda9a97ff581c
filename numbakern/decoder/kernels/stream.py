"""The small passes over a token's values: the residual sum with its norm, and two of tidying."""

from math import exp, sqrt
from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    LANES,
    Floats,
    Integers,
    Singles,
    exists,
    fill,
    kernel,
    load,
    multiply_add,
    store,
    total,
)

WIDTH = 2 * LANES


class NormJob(NamedTuple):
    """stream = kept + gain * change;  out = out_gain * weight * stream / rms(stream)"""

    stream: Singles  # [rows, width]
    kept: Singles  # the same, or null to start it
    change: Singles  # [rows, width]
    gain: float
    weight: Floats
    eps: float
    out: Singles
    out_gain: float
    width: int
    last: int  # tasks take the last so many rows
    of_each: int  # so many


@kernel
def norm_kernel(job: NormJob, task: int) -> None:
    run, place = divmod(task, job.last)
    start, squares = (
        ((run + 1) * job.of_each - job.last + place) * job.width,
        fill(0.0, FLOAT32, WIDTH),
    )
    for k in range(0, job.width, WIDTH):
        x = load(job.change + (start + k), job.width - k, WIDTH) * job.gain
        if exists(job.kept):
            x += load(job.kept + (start + k), job.width - k, WIDTH)
        store(job.stream + (start + k), x, job.width - k)
        squares = multiply_add(x, x, squares)
    scale = job.out_gain / sqrt(total(squares) / job.width + job.eps)
    for k in range(0, job.width, WIDTH):
        x = load(job.stream + (start + k), job.width - k, WIDTH) * scale
        x *= load(job.weight + k, job.width - k, WIDTH)
        store(job.out + (task * job.width + k), x, job.width - k)


class ReorderJob(NamedTuple):
    source: Singles  # [rows, width]
    order: Integers
    bias: Floats  # or null
    out: Singles
    width: int


@kernel
def reorder_kernel(job: ReorderJob, row: int) -> None:
    source, out = job.source + row * job.width, job.out + row * job.width
    for i in range(job.width):
        out[i] = source[job.order[i]]
    for k in range(0, job.width if exists(job.bias) else 0, LANES):
        store(
            out + k, load(out + k, job.width - k) + load(job.bias + k, job.width - k), job.width - k
        )


class SharedJob(NamedTuple):
    """out += sigmoid(logit) * shared"""

    out: Singles  # [rows, width]
    shared: Singles
    logits: Singles  # [rows], or null for a share of 1
    width: int


@kernel
def shared_kernel(job: SharedJob, row: int) -> None:
    share = 1 / (1 + exp(-job.logits[row])) if exists(job.logits) else 1.0
    for k in range(0, job.width, LANES):
        at, count = row * job.width + k, job.width - k
        sums = multiply_add(load(job.shared + at, count), share, load(job.out + at, count))
        store(job.out + at, sums, count)
