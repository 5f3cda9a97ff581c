"""Latent attention: all heads read one short vector for each token, which is all that is kept.

A head's keys and values are linear in that vector. So the one projection is applied to the query
instead, and the other to the result, and what lies between is attention with a single key head:

    key    | rotary part | latent |
    value                | latent |
"""

from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...codegen import Table, table
from ...quantized.kernels.products import Batch, MatmulJob, Matrices, Slots
from ...quantized.kernels.spans import SPAN
from ...quantized.kernels.transposed import padded, transposed_kernel
from ...quantized.planning import for_products, one_matrix, viewed
from ..cache import State
from ..kernels.attending import MAX_HEAD_DIM, AttentionJob, Operand, attend
from ..kernels.elements import Runs, copy_runs, runs
from ..kernels.heads import Heads, Shelf
from ..planning import Planner, Room
from ..reference import Context
from ..states.keys import KeysAndValues
from .attention import attended
from .linear import Linear, Projection, Projections, project, projections
from .norm import Norm

if TYPE_CHECKING:
    from ..description import Description


class ByHead(NamedTuple):
    """A matrix for each head, [heads, out, in], or if it `is_transposed` [heads, in, out]."""

    weight: Tensor
    is_transposed: bool = False

    @property
    def sizes(self) -> tuple[int, int]:
        """Of its output and its input."""
        _, first, second = self.weight.shape
        return (second, first) if self.is_transposed else (first, second)

    def matrices(self, dtype: torch.dtype) -> Tensor:
        """[heads, out, in]"""
        weight = self.weight.to(dtype) * 1
        return weight.mT if self.is_transposed else weight

    def check(self, name: str, heads: int | None, out: int | None, channels: int | None) -> None:
        Linear(self.weight).check(
            name, heads, *((channels, out) if self.is_transposed else (out, channels))
        )

    def plan(self, planner: Planner, x: Runs, out: Runs) -> None:
        """Both have a run for each head. In between, each head's rows lie together."""
        (width, channels), heads, rows = self.sizes, len(self.weight), planner.rows
        layer, stride = Linear(self.weight), padded(width) if self.is_transposed else width
        inputs, results = planner.room(heads * channels), planner.room(heads * stride)
        own = one_matrix(rows).reshape(-1, 3).tolist()
        batches = [Batch(h, h * rows + first, size) for h in range(heads) for _, first, size in own]
        copy_runs(planner, x, _together(planner, inputs, heads, channels), heads, channels)
        if self.is_transposed:
            job = MatmulJob(
                weights=Matrices(*map(planner.keep, viewed(layer.stored))),
                slots=Slots(planner.keep(table(*batches)), len(batches), 0),
                inputs=inputs,
                input_stride=4 * channels,
                out=planner.floats(results),
                out_stride=stride,
                task_size=SPAN,
                tasks_per_batch=(spans := -(-width // SPAN)),
                adds=False,
            )
            planner.each(transposed_kernel(layer.stored.format), job, len(batches) * spans)
        else:
            _multiply(planner, layer, table(*batches), inputs, results)
        copy_runs(planner, _together(planner, results, heads, stride), out, heads, width)


def _together(planner: Planner, start: Room, heads: int, width: int) -> Runs:
    """Of [heads, rows, width]."""
    return runs(planner, start, width, range(0, heads * planner.rows * width, planner.rows * width))


def _side_by_side(planner: Planner, start: Room, heads: int, width: int, skip: int = 0) -> Runs:
    """Of [rows, heads, width], from channel `skip` on."""
    return runs(planner, start, heads * width, range(skip, heads * width, width))


def _multiply(planner: Planner, stack: Linear, batches: Table, x: Room, out: Room) -> None:
    weights, rounding, slots = stack.stored, stack.rounding(planner), stack.width * planner.rows
    [views] = for_products([weights], rounding, planner.rows, len(batches) // 3)
    packed = planner.bytes(slots * rounding.form(weights.format).row_bytes(weights.shape[-1]))
    layers = planner.table(Projection(views, True, packed, planner.floats(out)))
    planner.call(projections, Projections(planner.floats(x), slots, batches, layers, 1))


class LatentAttention(NamedTuple):
    """Causal. The model's rotary positions turn the first channels of each query, and `turned`."""

    query: Linear  # for each head: the rotary part, and then the rest
    turned: Linear  # the rotary part of the key, which all heads share
    latent: Linear
    latent_norm: Norm
    to_latent: ByHead  # from the rest of a query: the transpose of what gives a head's keys
    from_latent: ByHead  # what gives its values
    out: Linear
    scale: float  # of the scores
    narrowing: tuple[Linear, Norm] | None = None  # which come before `query`

    def _heads(self) -> Heads:
        return Heads(self.turned.width + self.latent.width, values_from=self.turned.width)

    def reference(self, x: Tensor, context: Context) -> Tensor:
        rotary, cut, heads = context.model.rotary, self.turned.width, len(self.to_latent.weight)
        q = self.narrowing[1].reference(self.narrowing[0].reference(x)) if self.narrowing else x
        q = self.query.reference(q).unflatten(-1, (heads, -1)).transpose(1, 2)  # [B, heads, T, *]
        latent = self.latent_norm.reference(self.latent.reference(x))[:, None]
        turned = self.turned.reference(x)[:, None].expand(-1, heads, -1, cut)
        k = torch.cat([turned, latent @ self.to_latent.matrices(x.dtype)], -1)
        q, k = (rotary.reference(t, context.positions) for t in (q, k))
        v = latent @ self.from_latent.matrices(x.dtype).mT
        return self.out.reference(attended(q @ k.mT * self.scale, v, context.mask[:, None], None))

    def check(self, name: str, model: "Description") -> None:
        cut, _ = self.turned.check(f"{name}.turned", 2 * model.rotary.pairs or -1, model.dim)
        latent, _ = self.latent.check(f"{name}.latent", None, model.dim)
        if cut + latent > MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has keys of {cut + latent}, and they may be up to {MAX_HEAD_DIM}"
            )
        self.latent_norm.check(f"{name}.latent_norm", latent)
        self.to_latent.check(f"{name}.to_latent", None, latent, None)
        self.from_latent.check(
            f"{name}.from_latent", heads := len(self.to_latent.weight), None, latent
        )
        channels = model.dim
        if self.narrowing:
            channels, _ = self.narrowing[0].check(f"{name}.narrowing[0]", None, model.dim)
            self.narrowing[1].check(f"{name}.narrowing[1]", channels)
        self.query.check(f"{name}.query", heads * (cut + self.to_latent.sizes[1]), channels)
        self.out.check(f"{name}.out", model.dim, heads * self.from_latent.sizes[0])

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return [KeysAndValues.empty(batch, 1, self._heads(), dtype)]

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        turns, start, form = model.rotary.plan(planner), len(planner.calls), self._heads()
        (width, cut, _), size, heads = form, form.value_width, len(self.to_latent.weight)
        first, (state, shelf) = (
            self.narrowing[0] if self.narrowing else self.query,
            planner.state(Shelf),
        )
        q, turned, latent = rooms = [planner.room(n) for n in (first.width, cut, size)]
        project(planner, x, (first, self.turned, self.latent), rooms)
        self.latent_norm.plan(planner, latent, latent, planner.rows * size)
        if self.narrowing:
            self.narrowing[1].plan(planner, q, q, planner.rows * first.width)
            project(planner, q, [self.query], [q := planner.room(self.query.width)])

        side_by_side, own = partial(_side_by_side, planner), self.query.width // heads
        keys, queries = planner.room(width), planner.room(heads * width)
        copy_runs(planner, side_by_side(turned, 1, cut), side_by_side(keys, 1, width), 1, cut)
        copy_runs(
            planner, side_by_side(latent, 1, size), side_by_side(keys, 1, width, cut), 1, size
        )
        copy_runs(
            planner, side_by_side(q, heads, own), side_by_side(queries, heads, width), heads, cut
        )
        self.to_latent.plan(
            planner, side_by_side(q, heads, own, cut), side_by_side(queries, heads, width, cut)
        )
        job = AttentionJob(
            queries=Operand(queries),
            keys=Operand(keys),
            values=Operand(),
            out=(mixed := planner.room(heads * size)),
            key_heads=1,
            group=heads,
            scale=self.scale,
            shelf=shelf,
            turns=turns,
        )
        attend(planner, job, form, model.rotary, state, start)
        value, values = self.from_latent.sizes[0], planner.room(self.out.weight.shape[1])
        self.from_latent.plan(
            planner, side_by_side(mixed, heads, size), side_by_side(values, heads, value)
        )
        project(planner, values, [self.out], [out])
