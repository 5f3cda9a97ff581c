"""Several residual streams. A block reads a gated mean of them, and adds a share to each."""

from math import exp
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...codegen import (
    FLOAT32,
    LANES,
    Singles,
    exists,
    fill,
    kernel,
    load,
    multiply_add,
    sigmoid,
    store,
)
from ..cache import State
from ..kernels.elements import apply, gated
from ..planning import Planner, Room
from ..reference import Context
from .linear import Linear, project
from .norm import Norm, Stream

if TYPE_CHECKING:
    from ..description import Body, Description


class SpreadJob(NamedTuple):
    """out[row, s] = kept[row, s] + gain * 2 sigmoid(shares[row, s] / streams) * change[row]"""

    kept: Singles  # [rows, streams, width], or null
    change: Singles  # [rows, width]
    shares: Singles  # [rows, streams], or null for all of the change
    gain: float
    out: Singles
    streams: int
    width: int


@kernel
def spread_kernel(job: SpreadJob, row: int) -> None:
    width = job.width
    for s in range(job.streams):
        at, gain = row * job.streams + s, job.gain
        if exists(job.shares):
            gain *= 2 / (1 + exp(-job.shares[at] / job.streams))
        for k in range(0, width, LANES):
            x = load(job.change + (row * width + k), width - k) * gain
            if exists(job.kept):
                x += load(job.kept + (at * width + k), width - k)
            store(job.out + (at * width + k), x, width - k)


def plan_sum(planner: Planner, stream: Stream, norm: Norm) -> Room:
    """Bring the streams up to date. Returns them normalised."""
    normed = planner.room(size := len(norm.weight))
    job = SpreadJob(
        kept=stream.kept,
        change=stream.change,
        shares=stream.shares if stream.has_shares else 0,
        gain=stream.gain,
        out=stream.total,
        streams=size // norm.width,
        width=norm.width,
    )
    planner.each(spread_kernel, job, planner.rows)
    norm.plan(planner, stream.total, normed, planner.rows * size)
    return normed


class MeanJob(NamedTuple):
    x: Singles  # [rows, streams, width]
    gates: Singles  # the same, before their sigmoid
    gain: float
    out: Singles  # [rows, width]
    streams: int
    width: int


@kernel
def mean_kernel(job: MeanJob, row: int) -> None:
    for k in range(0, job.width, LANES):
        sums, left = fill(0.0, FLOAT32), job.width - k
        for s in range(job.streams):
            at = (row * job.streams + s) * job.width + k
            sums = multiply_add(load(job.x + at, left), sigmoid(load(job.gates + at, left)), sums)
        store(job.out + (row * job.width + k), sums * (job.gain / job.streams), left)


class Mixer(NamedTuple):
    """With n = norm(x): the mean over the streams of n * sigmoid(up(silu(down(n) / streams)))."""

    norm: Norm  # of each stream
    down: Linear
    up: Linear

    @property
    def streams(self) -> int:
        return len(self.norm.weight) // self.norm.width

    def reference(self, x: Tensor) -> Tensor:
        x = self.norm.reference(x)
        gates = self.up.reference(functional.silu(self.down.reference(x) / self.streams)).sigmoid()
        return (x * gates).unflatten(-1, (self.streams, -1)).mean(-2)

    def check(self, name: str, dim: int, streams: int) -> None:
        self.norm.check(f"{name}.norm", streams * dim, run=dim)
        rank, _ = self.down.check(f"{name}.down", None, streams * dim)
        self.up.check(f"{name}.up", streams * dim, rank)

    def plan_after_sum(
        self, planner: Planner, stream: Stream, gain: float = 1.0, shares: Linear | None = None
    ) -> None:
        """As a `Norm`'s. `shares` is projected beside `down`, for the next sum."""
        normed = plan_sum(planner, stream, self.norm)
        thin, gates = planner.room(self.down.width), planner.room(self.up.width)
        layers = [self.down, shares] if shares else [self.down]
        project(planner, normed, layers, [thin, stream.shares][: len(layers)])
        apply(planner, gated, thin, thin, planner.rows * self.down.width, 1 / self.streams)
        project(planner, thin, [self.up], [gates])
        job = MeanJob(normed, gates, gain, stream.normed, self.streams, self.norm.width)
        planner.each(mean_kernel, job, planner.rows)


class StreamsBlock(NamedTuple):
    """Each stream += 2 sigmoid(its row of shares(mixer.norm(x)) / streams) * body(mixer(x))"""

    mixer: Mixer
    shares: Linear
    body: "Body"

    def reference(self, x: Tensor, context: Context) -> Tensor:
        shares = self.shares.reference(self.mixer.norm.reference(x)) / self.mixer.streams
        change = self.body.reference(self.mixer.reference(x), context)
        return x + (2 * shares.sigmoid()[..., None] * change[..., None, :]).flatten(-2)

    def check(self, name: str, model: "Description") -> None:
        self.mixer.check(f"{name}.mixer", model.dim, model.streams)
        self.shares.check(f"{name}.shares", model.streams, model.streams * model.dim)
        self.body.check(name, model)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return self.body.states(model, batch, dtype)

    def plan(self, planner: Planner, model: "Description", stream: Stream) -> Stream:
        self.mixer.plan_after_sum(planner, stream, shares=self.shares)
        self.body.plan(planner, model, stream.normed, stream.change)
        return stream._replace(kept=stream.total, gain=1.0, has_shares=True)
