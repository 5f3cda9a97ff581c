"""RMS normalisation, and the residual sum that is done in the same pass."""

from math import sqrt
from typing import NamedTuple

from torch import Tensor

from ...codegen import (
    FLOAT32,
    LANES,
    Floats,
    Singles,
    Typed,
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
from ..kernels.elements import picked
from ..planning import Planner, Room

WIDTH = 2 * LANES


class NormJob(NamedTuple):
    """total = (kept + gain * change) * scale;  out = out_gain * (weight + offset) * total / rms"""

    total: Singles  # [rows, width]
    change: Singles  # the same
    width: int
    out: Singles = 0  # the same, or null for the sum alone
    weight: Floats = Typed()  # [runs, width]; tasks take its runs in turn
    runs: int = 1
    offset: float = 0.0
    eps: float = 0.0
    out_gain: float = 1.0
    kept: Singles = 0  # as the total, or null
    gain: float = 1.0
    scale: Floats = Typed()  # one number, or null


@kernel
def norm_kernel(job: NormJob, task: int) -> None:
    start = task * job.width
    squares, scale = fill(0.0, FLOAT32, WIDTH), job.scale[0] if exists(job.scale) else 1.0
    for k in range(0, job.width, WIDTH):
        x = load(job.change + (start + k), job.width - k, WIDTH) * job.gain
        if exists(job.kept):
            x += load(job.kept + (start + k), job.width - k, WIDTH)
        x *= scale
        store(job.total + (start + k), x, job.width - k)
        squares = multiply_add(x, x, squares)
    size, weight = (
        sqrt(total(squares) / job.width + job.eps),
        job.weight + task % job.runs * job.width,
    )
    for k in range(0, job.width if exists(job.out) else 0, WIDTH):
        x = load(job.total + (start + k), job.width - k, WIDTH) * (job.out_gain / size)
        x *= load(weight + k, job.width - k, WIDTH) + job.offset
        store(job.out + (start + k), x, job.width - k)


class Stream(NamedTuple):
    """The residual stream between two blocks, which is `(kept + gain * change) * scale`.

    A block leaves its result in `change`. The next norm puts the sum in `total`, and its own result
    in `normed`.
    """

    total: Room
    kept: int  # `total`, or 0 before the first block
    change: Room
    gain: float
    normed: Room
    shares: Room  # where there are several streams: how much of the change each one gets
    has_shares: bool = False
    scale: Tensor | None = None

    def summed(self, job: NormJob) -> NormJob:
        """The same job, after the sum."""
        return job._replace(
            change=self.change, kept=self.kept, gain=self.gain, scale=floats_of(self.scale)
        )

    def narrowed(self, planner: Planner, dim: int, streams: int) -> "Stream":
        """The rows that get logits, with which `planner` then goes on."""
        numbers = planner.narrow()
        total, change, shares = (
            picked(planner, x, width, numbers)
            for x, width in (
                (self.total, streams * dim),
                (self.change, dim),
                (self.shares, streams),
            )
        )
        return self._replace(total=total, kept=self.kept and total, change=change, shares=shares)


class Norm(NamedTuple):
    """RMS normalisation of each run of `len(weight)` values, or of `run` values."""

    weight: Tensor
    eps: float = 1e-5
    offset: float = 0.0  # added to the weight
    gain: float = 1.0
    run: int | None = None

    @property
    def width(self) -> int:
        return self.run or len(self.weight)

    def reference(self, x: Tensor) -> Tensor:
        runs = x.unflatten(-1, (-1, self.width))
        runs = runs * (runs.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        weight = (self.weight.to(x.dtype) + self.offset) * self.gain
        return (runs.flatten(-2).unflatten(-1, (-1, len(weight))) * weight).flatten(-2)

    def check(self, name: str, *widths: int, run: int | None = None) -> None:
        """Its weight may have any of these."""
        width = self.weight.numel() if self.weight.numel() in widths else widths[0]
        check_rows(f"{name}.weight", self.weight, FLOAT_DTYPES, (width,))
        if self.run != run:
            raise ValueError(f"{name}.run is {self.run!r}, but must be {run!r}")

    def job(self, x: Room, out: Room) -> NormJob:
        """A task is one run."""
        return NormJob(
            total=x,
            change=x,
            width=self.width,
            out=out,
            weight=floats_of(self.weight),
            runs=len(self.weight) // self.width,
            offset=self.offset,
            eps=self.eps,
            out_gain=self.gain,
        )

    def plan(self, planner: Planner, x: Room, out: Room, size: int) -> None:
        """For so many values in all."""
        planner.each(norm_kernel, self.job(x, out), size // self.width)

    def plan_after_sum(self, planner: Planner, stream: Stream, gain: float = 1.0) -> None:
        job = stream.summed(self.job(stream.total, stream.normed))
        planner.each(norm_kernel, job._replace(out_gain=gain * self.gain), planner.rows)
