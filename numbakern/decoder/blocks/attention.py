"""Causal attention with rotary positions."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ...quantized.stored import check_rows
from ...runtime.tensors import FLOAT_DTYPES, floats_of
from ..cache import State
from ..kernels.attending import MAX_HEAD_DIM, NO_WINDOW, AttentionJob, Operand, attend, operand
from ..kernels.elements import apply, gated
from ..kernels.heads import Chosen, Heads, Shelf
from ..planning import Planner, Room
from ..reference import Context
from ..states.keys import KeysAndValues
from .indexer import Indexer
from .linear import Linear, project
from .norm import Norm
from .rotary import Rotary

if TYPE_CHECKING:
    from ..description import Description


def attended(
    scores: Tensor, values: Tensor, seen: Tensor, window: int | None, sinks: Tensor | None = None
) -> Tensor:
    """[B, T, heads * width], of scores [B, heads, T, T], where `seen` broadcasts to [B, T, T]."""
    distance = torch.arange(scores.shape[-1])[:, None] - torch.arange(scores.shape[-1])
    seen = (distance >= 0) & (distance < (window or torch.inf)) & seen
    scores = scores.masked_fill(~seen[:, None], -torch.inf)
    sinks = scores.new_full((1,), -1e30) if sinks is None else sinks.to(scores.dtype)
    sinks = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (shares @ values).transpose(1, 2).flatten(2)


class Attention(NamedTuple):
    """Causal, with rotary positions, and keys shared by groups of heads."""

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    scale: float | None = None  # of the scores; by default one over the root of a head's width
    window: int | None = None  # how many tokens a query sees, itself included
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax, and has no value
    query_norm: Norm | None = None  # as wide as one head, or as all
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    gate: Linear | None = None  # its sigmoid multiplies what goes into `out`
    rotary: Rotary | None = None  # if not the model's
    head_width: int | None = None  # if not twice the number of frequencies
    reuses_keys: bool = False  # and values, of the last block before it that has this very `key`
    indexer: Indexer | None = None  # chooses the tokens that each query sees

    def _rotary(self, model: "Description") -> Rotary:
        return self.rotary or model.rotary

    def _heads(self, model: "Description") -> Heads:
        width = self.head_width or 2 * self._rotary(model).pairs
        return Heads(width, are_chosen=self.indexer is not None)

    def _scale(self, width: int) -> float:
        return width**-0.5 if self.scale is None else self.scale

    def reference(self, x: Tensor, context: Context) -> Tensor:
        width, rotary = self._heads(context.model).width, self._rotary(context.model)
        norms, seen = (self.query_norm, self.key_norm, self.value_norm), context.mask[:, None]
        q, k, v = (
            (norm.reference(y) if norm else y).unflatten(-1, (-1, width)).transpose(1, 2)
            for y, norm in zip((layer.reference(x) for layer in self[:3]), norms, strict=True)
        )  # [B, heads, T, width]
        q, k = (rotary.reference(t, context.positions) for t in (q, k))
        k, v = context.left[id(self.key)] = (
            context.left[id(self.key)] if self.reuses_keys else (k, v)
        )
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        seen = self.indexer.reference(x, rotary, context) if self.indexer else seen
        y = attended(q @ k.mT * self._scale(width), v, seen, self.window, self.sinks)
        return self.out.reference(y * self.gate.reference(x).sigmoid() if self.gate else y)

    def check(self, name: str, model: "Description") -> None:
        (rotary := self._rotary(model)).check(f"{name}.rotary")
        if self.rotary and (rotary.positions is not None or rotary.long is not None):
            raise ValueError(f"{name}.rotary has a table or long frequencies; only the model's may")
        if not max(2 * rotary.pairs, 1) <= (width := self._heads(model).width) <= MAX_HEAD_DIM:
            raise ValueError(
                f"{name} has heads of {width}, and they may be up to {MAX_HEAD_DIM}, and no less "
                "than twice the number of frequencies"
            )
        queries, _ = self.query.check(f"{name}.query", None, model.dim)
        keys, _ = self.key.check(f"{name}.key", None, model.dim)
        if queries % keys or keys % width:
            raise ValueError(
                f"{name} has {queries} query and {keys} key channels, which are not whole groups "
                f"of heads of {width}"
            )
        self.value.check(f"{name}.value", keys, model.dim)
        self.out.check(f"{name}.out", model.dim, queries)
        for part, channels in (("query", queries), ("key", keys), ("value", keys)):
            if norm := getattr(self, f"{part}_norm"):
                norm.check(f"{name}.{part}_norm", width, channels)
        if self.gate:
            self.gate.check(f"{name}.gate", queries, model.dim)
        if self.sinks is not None:
            check_rows(f"{name}.sinks", self.sinks, FLOAT_DTYPES, (queries // width,))
        if self.window is not None and not (isinstance(self.window, int) and self.window > 0):
            raise ValueError(f"{name}.window is {self.window!r}; use a positive integer, or None")
        if self.indexer:
            if self.window:
                raise ValueError(f"{name} has an indexer and a window; give it only one")
            self.indexer.check(f"{name}.indexer", model.dim, rotary)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        found, heads = (
            self.indexer.states(batch, self._rotary(model)) if self.indexer else [],
            self._heads(model),
        )
        count = self.key.width // heads.width
        own = KeysAndValues.empty(batch, count, heads, dtype, self.window)
        return found if self.reuses_keys else [*found, own]

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        heads, rotary = self._heads(model), self._rotary(model)
        turns = rotary.plan(planner)
        chosen = self.indexer.plan(planner, x, rotary) if self.indexer else Chosen(0, 0)
        if not self.reuses_keys:
            planner.left[id(self.key)] = heads, self.window, planner.state(Shelf)
        *form, (state, shelf) = planner.left.get(id(self.key), [(0, 0)])
        if form != [heads, self.window]:
            raise ValueError("reuses_keys needs an earlier block with this key, width and window")
        layers = [self.query] if self.reuses_keys else [self.query, self.key, self.value]
        layers += [self.gate] if self.gate else []
        rooms, start = [planner.room(layer.width) for layer in layers], len(planner.calls)
        project(planner, x, layers, rooms)
        keys = values = Operand()
        if not self.reuses_keys:
            keys = operand(rooms[1], self.key.width, self.key_norm)
            values = operand(rooms[2], self.key.width, self.value_norm)
        job = AttentionJob(
            queries=operand(rooms[0], self.query.width, self.query_norm),
            keys=keys,
            values=values,
            out=(mixed := planner.room(self.query.width)),
            key_heads=self.key.width // heads.width,
            group=self.query.width // self.key.width,
            scale=self._scale(heads.width),
            shelf=shelf,
            turns=turns,
            window=min(self.window or NO_WINDOW, NO_WINDOW),
            sinks=floats_of(self.sinks),
            chosen=chosen,
        )
        attend(planner, job, heads, rotary, state, start)
        if self.gate:
            apply(planner, gated, mixed, rooms[-1], planner.rows * self.query.width)
        project(planner, mixed, [self.out], [out])
