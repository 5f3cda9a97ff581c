"""A short causal convolution of each channel, and LFM2's block around it."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...codegen import (
    FLOAT32,
    LANES,
    Floats,
    Singles,
    Task,
    copy,
    load,
    multiply_add,
    rearranged,
    sigmoid,
    specialised,
    stack,
    store,
)
from ...quantized.stored import check_rows
from ...runtime.tensors import FLOAT_DTYPES, check, floats_of
from ...runtime.threads import threads
from ..cache import State
from ..kernels.elements import apply, masked, multiplied
from ..planning import Planner, Room
from ..reference import Context
from ..states.recurrent import Recurrent, next_state, state_at
from ..step import Sequences
from .linear import Linear, project

if TYPE_CHECKING:
    from ..description import Description

TASK_CHANNELS = 64, 512  # the fewest and the most
MAX_TAPS = MAX_SPACING = 16


class History(Recurrent):
    """[batch, tokens, channels]: the last inputs, the oldest first."""


class ConvolveJob(NamedTuple):
    sequences: Sequences
    history: int  # the state's word
    x: Singles  # [rows, channels]
    weight: Floats  # [channels, taps]
    bias: Floats
    out: Singles
    channels: int
    spacing: int
    task_channels: int


@specialised
def convolve_kernel(taps: int, is_activated: bool) -> Task:
    """A task is some channels of one sequence."""
    tile, size = taps * LANES, taps * max(TASK_CHANNELS)
    by_tap = rearranged(lane * taps + tap for tap in range(taps) for lane in range(LANES))

    def convolve(job: ConvolveJob, task: int) -> None:
        number, part = divmod(task, -(-job.channels // job.task_channels))
        sequence, first, stride = job.sequences.each[number], part * job.task_channels, job.channels
        width, kept = min(stride - first, job.task_channels), (taps - 1) * job.spacing
        history, weights = state_at(sequence, job.history) + first, stack(FLOAT32, size)
        x, out = (
            job.x + (sequence.first_row * stride + first),
            job.out + (sequence.first_row * stride + first),
        )
        for k in range(0, width, LANES):
            own = load(job.weight + (first + k) * taps, (width - k) * taps, tile)
            store(weights + k * taps, by_tap(own))
        for token in range(sequence.tokens):
            for k in range(0, width, LANES):
                sums = load(job.bias + (first + k), width - k)
                for tap in range(taps):
                    at = token + tap * job.spacing  # in the history and x, end to end
                    row = history + at * stride if at < kept else x + (at - kept) * stride
                    weight = load(weights + (k * taps + tap * LANES))
                    sums = multiply_add(load(row + k, width - k), weight, sums)
                sums = sums * sigmoid(sums) if is_activated else sums
                store(out + (token * stride + k), sums, width - k)
        for at in range(sequence.tokens, sequence.tokens + kept):
            row = history + at * stride if at < kept else x + (at - kept) * stride
            copy(history + (at - sequence.tokens) * stride, row, width)

    return convolve


class Convolution(NamedTuple):
    weight: Tensor  # [channels, 1, taps]; the last tap meets the token itself
    bias: Tensor | None = None
    is_activated: bool = False  # by SiLU
    spacing: int = 1  # of the taps, in tokens

    @property
    def _kept(self) -> int:
        return (self.weight.shape[2] - 1) * self.spacing

    def reference(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.bias.to(x.dtype)
        x, weight = functional.pad(x.mT, (self._kept, 0)), self.weight.to(x.dtype)
        y = functional.conv1d(x, weight, bias, dilation=self.spacing, groups=len(weight)).mT
        return functional.silu(y) if self.is_activated else y

    def check(self, name: str, channels: int) -> None:
        check(f"{name}.weight", weight := self.weight, FLOAT_DTYPES)
        fits = weight.dim() == 3 and weight.shape[:2] == (channels, 1) and weight.is_contiguous()
        if not (fits and 1 < weight.shape[2] <= MAX_TAPS) or weight.is_neg():
            raise ValueError(
                f"{name}.weight must be contiguous, and [{channels}, 1, 2 to {MAX_TAPS}]"
            )
        if self.bias is not None:
            check_rows(f"{name}.bias", self.bias, FLOAT_DTYPES, (channels,))
        if type(self.spacing) is not int or not 0 < self.spacing <= MAX_SPACING:
            raise ValueError(f"{name}.spacing is {self.spacing!r}; use 1 to {MAX_SPACING}")

    def state(self, batch: int) -> History:
        return History(batch, self._kept, len(self.weight))

    def plan(self, planner: Planner, x: Room) -> Room:
        channels, _, taps = self.weight.shape
        fewest, most = TASK_CHANNELS
        share = channels // threads() // fewest * fewest
        job = ConvolveJob(
            sequences=planner.sequences,
            history=next_state(planner),
            x=x,
            weight=floats_of(self.weight),
            bias=floats_of(self.bias),
            out=(out := planner.room(channels)),
            channels=channels,
            spacing=self.spacing,
            task_channels=min(max(share, fewest), most),
        )
        tasks = planner.shape.sequences * -(-channels // job.task_channels)
        planner.each(convolve_kernel(taps, bool(self.is_activated)), job, tasks)
        return out


class GatedConvolution(NamedTuple):
    """out(after(x) * convolution(before(x) * value(x)))"""

    before: Linear
    after: Linear
    value: Linear
    convolution: Convolution
    out: Linear

    def reference(self, x: Tensor, context: Context) -> Tensor:
        before, after, value = (layer.reference(x * context.mask[..., None]) for layer in self[:3])
        return self.out.reference(after * self.convolution.reference(before * value))

    def check(self, name: str, model: "Description") -> None:
        width, _ = self.before.check(f"{name}.before", None, model.dim)
        self.after.check(f"{name}.after", width, model.dim)
        self.value.check(f"{name}.value", width, model.dim)
        self.convolution.check(f"{name}.convolution", width)
        self.out.check(f"{name}.out", model.dim, width)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return [self.convolution.state(batch)]

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        before, after, value = rooms = [planner.room(self.value.width) for _ in range(3)]
        project(planner, masked(planner, x, model.dim), self[:3], rooms)
        apply(planner, multiplied, value, before, size := planner.rows * self.value.width)
        apply(planner, multiplied, after, self.convolution.plan(planner, value), size)
        project(planner, after, [self.out], [out])
