"""RMS normalisation, and the residual sum that is done in the same pass."""

from math import sqrt
from typing import NamedTuple

from torch import Tensor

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
from ...quantized.stored import check_rows
from ...runtime.tensors import FLOAT_DTYPES, floats_of
from ..planning import Planner, Room

WIDTH = 2 * LANES


class NormJob(NamedTuple):
    """total = kept + gain * change;  out = out_gain * weight * total / rms(total)"""

    total: Singles  # [rows, width]
    change: Singles  # the same
    weight: Floats
    eps: float
    out: Singles  # [tasks, width]
    width: int
    kept: Singles = 0  # as the total, or null
    gain: float = 1.0
    out_gain: float = 1.0
    rows: Integers = 0  # which one each task takes, or null for all in order


@kernel
def norm_kernel(job: NormJob, task: int) -> None:
    start = (job.rows[task] if exists(job.rows) else task) * job.width
    squares = fill(0.0, FLOAT32, WIDTH)
    for k in range(0, job.width, WIDTH):
        x = load(job.change + (start + k), job.width - k, WIDTH) * job.gain
        if exists(job.kept):
            x += load(job.kept + (start + k), job.width - k, WIDTH)
        store(job.total + (start + k), x, job.width - k)
        squares = multiply_add(x, x, squares)
    scale = job.out_gain / sqrt(total(squares) / job.width + job.eps)
    for k in range(0, job.width, WIDTH):
        x = load(job.total + (start + k), job.width - k, WIDTH) * scale
        x *= load(job.weight + k, job.width - k, WIDTH)
        store(job.out + (task * job.width + k), x, job.width - k)


class Stream(NamedTuple):
    """The residual stream between two blocks, which is `kept + gain * change`.

    A block leaves its result in `change`. The next norm puts the sum in `total`, and its own result
    in `normed`.
    """

    total: Room
    kept: int  # `total`, or 0 before the first block
    change: Room
    gain: float
    normed: Room


class Norm(NamedTuple):
    """RMS normalisation of each run of `len(weight)` values."""

    weight: Tensor
    eps: float = 1e-5

    def reference(self, x: Tensor) -> Tensor:
        runs = x.unflatten(-1, (-1, len(self.weight)))
        size = (runs.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return (runs * size * self.weight).flatten(-2).to(x.dtype)

    def check(self, name: str, *widths: int) -> None:
        """It may have any of these."""
        width = self.weight.numel() if self.weight.numel() in widths else widths[0]
        check_rows(f"{name}.weight", self.weight, FLOAT_DTYPES, (width,))

    def job(self, x: Room, out: Room) -> NormJob:
        """A task is one run."""
        return NormJob(x, x, floats_of(self.weight), self.eps, out, len(self.weight))

    def plan_after_sum(
        self, planner: Planner, stream: Stream, count: int, rows: int = 0, gain: float = 1.0
    ) -> None:
        """For the `count` rows whose numbers lie at `rows`, or for the first ones."""
        job = self.job(stream.total, stream.normed)._replace(
            change=stream.change, kept=stream.kept, gain=stream.gain, out_gain=gain, rows=rows
        )
        planner.each(norm_kernel, job, count)
