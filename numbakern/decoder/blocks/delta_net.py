"""The gated delta net: linear attention, whose memory has a fixed size, behind a convolution."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...quantized.stored import check_rows
from ...runtime.tensors import FLOAT_DTYPES, floats_of
from ..cache import State
from ..kernels.delta import EPS, DeltaJob, delta_kernel
from ..kernels.elements import masked
from ..planning import Planner, Room
from ..reference import Context
from ..states.recurrent import Recurrent, next_state
from .convolution import Convolution
from .linear import Linear, project
from .norm import Norm, norm_kernel

if TYPE_CHECKING:
    from ..description import Description

MAX_WIDTH = 512


class Memory(Recurrent):
    """[batch, heads, key width, value width]"""


class DeltaNet(NamedTuple):
    """Neighbouring heads share a query and a key."""

    mixed: Linear  # all queries, all keys, and all values
    gate: Linear  # as the values
    decay: Linear  # a row for each head
    rate: Linear  # the same
    convolution: Convolution  # of `mixed`
    decay_bias: Tensor  # [heads]; a token keeps exp(-exp(log_speed) * softplus(decay + bias))
    log_speed: Tensor
    norm: Norm  # of each head's result
    out: Linear
    key_heads: int
    gate_activation: str = "silu"  # or "sigmoid"

    @property
    def _sizes(self) -> tuple[int, int, int]:
        """The heads, and the widths of a key and a value."""
        heads, values = self.decay.width, self.gate.width
        return heads, (self.mixed.width - values) // (2 * self.key_heads), values // heads

    def reference(self, x: Tensor, context: Context) -> Tensor:
        (heads, key_width, value_width), x = self._sizes, x * context.mask[..., None]
        mixed, gate, time, rate = (layer.reference(x) for layer in self[:4])
        sizes = [self.key_heads * key_width] * 2 + [heads * value_width]
        q, k, v = self.convolution.reference(mixed).split(sizes, -1)
        q, k = (
            t.unflatten(-1, (-1, key_width)).repeat_interleave(heads // self.key_heads, 2)
            for t in (q, k)
        )
        q, k = (t * (t.square().sum(-1, keepdim=True) + EPS).rsqrt() for t in (q, k))
        v, speed = v.unflatten(-1, (heads, -1)), self.log_speed.to(x.dtype).exp()
        decay = (-speed * functional.softplus(time + self.decay_bias)).exp()  # [B, T, heads]
        memory, y = x.new_zeros(len(x), heads, key_width, value_width), []
        for t in range(x.shape[1]):
            memory = memory * decay[:, t, :, None, None]
            change = (v[:, t, :, None] - k[:, t, :, None] @ memory) * rate[
                :, t, :, None, None
            ].sigmoid()
            memory = memory + k[:, t, :, :, None] * change
            y.append((q[:, t, :, None] @ memory).flatten(1) / key_width**0.5)
        share = functional.silu(gate) if self.gate_activation == "silu" else gate.sigmoid()
        return self.out.reference(self.norm.reference(torch.stack(y, 1)) * share)

    def check(self, name: str, model: "Description") -> None:
        mixed, values, heads = (
            getattr(self, part).check(f"{name}.{part}", None, model.dim)[0]
            for part in ("mixed", "gate", "decay")
        )
        if type(self.key_heads) is not int or self.key_heads < 1 or heads % self.key_heads:
            raise ValueError(f"{name}.key_heads is {self.key_heads!r}; use a divisor of {heads}")
        _, key_width, value_width = self._sizes
        is_whole = (2 * self.key_heads * key_width + values, heads * value_width) == (mixed, values)
        if not (is_whole and all(0 < width <= MAX_WIDTH for width in (key_width, value_width))):
            raise ValueError(f"{name}.mixed and .gate must hold whole heads of up to {MAX_WIDTH}")
        self.rate.check(f"{name}.rate", heads, model.dim)
        self.convolution.check(f"{name}.convolution", mixed)
        for part in ("decay_bias", "log_speed"):
            check_rows(f"{name}.{part}", getattr(self, part), FLOAT_DTYPES, (heads,))
        self.norm.check(f"{name}.norm", value_width)
        self.out.check(f"{name}.out", model.dim, values)
        if self.gate_activation not in ("silu", "sigmoid"):
            raise ValueError(
                f"{name}.gate_activation is {self.gate_activation!r}; use silu or sigmoid"
            )

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return [self.convolution.state(batch), Memory(batch, *self._sizes)]

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        (heads, *widths), results = self._sizes, planner.room(self.gate.width)
        mixed, gates, decays, rates = rooms = [planner.room(layer.width) for layer in self[:4]]
        project(planner, masked(planner, x, model.dim), self[:4], rooms)
        job = DeltaJob(
            sequences=planner.sequences,
            mixed=self.convolution.plan(planner, mixed),
            memory=next_state(planner),
            gates=gates,
            decays=decays,
            rates=rates,
            decay_bias=floats_of(self.decay_bias),
            log_speed=floats_of(self.log_speed),
            out=results,
            norm_kernel=norm_kernel.address,
            norm=self.norm.job(results, results),
            key_heads=self.key_heads,
            heads=heads,
            is_silu=self.gate_activation == "silu",
        )
        planner.each(delta_kernel(*widths), job, planner.shape.sequences * heads)
        project(planner, results, [self.out], [out])
