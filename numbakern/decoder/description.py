"""What a decoder computes: an embedding, a list of residual blocks, and a head."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..quantized.tensor import QuantizedWeight
from ..runtime.tensors import FLOAT_DTYPES
from .blocks.linear import Linear, look_up, project
from .blocks.norm import Norm, Stream
from .blocks.rotary import Rotary, Turns
from .cache import State
from .planning import Logits, Planner, Room
from .reference import Context


class Body(Protocol):
    """What a block does between its norm and its sum. Each kind is a file in `blocks/`."""

    def check(self, name: str, model: "Description") -> None:
        """Raise for any shape, dtype or layout that its kernels could not safely read."""

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        """Empty ones, in the order in which `plan` asks for them."""

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        """Append the calls that take x to `out`, both [rows, D]. They leave x as it is."""

    def reference(self, x: Tensor, context: Context) -> Tensor:
        """The same in plain torch, for whole sequences [B, T, D]."""


class Block(NamedTuple):
    """x += gain * body(norm(x))"""

    norm: Norm
    body: Body
    gain: float = 1.0

    def check(self, name: str, model: "Description") -> None:
        self.norm.check(f"{name}.norm", model.dim)
        if not hasattr(self.body, "plan"):
            raise TypeError(
                f"{name}.body is a {type(self.body).__name__}; give a record of numbakern.decoder, "
                "such as an Attention"
            )
        self.body.check(name, model)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return self.body.states(model, batch, dtype)

    def plan(self, planner: Planner, model: "Description", stream: Stream) -> Stream:
        self.norm.plan_after_sum(planner, stream, planner.rows)
        self.body.plan(planner, model, stream.normed, stream.change)
        return stream._replace(kept=stream.total, gain=self.gain)

    def reference(self, x: Tensor, context: Context) -> Tensor:
        return x + self.gain * self.body.reference(self.norm.reference(x), context)


class Description(NamedTuple):
    embedding: Tensor  # [vocabulary, D]
    blocks: tuple[Block, ...]
    norm: Norm
    head: Linear
    frequencies: Tensor | Turns  # of the rotary positions, in radians: [half a head's width]
    rotary_gain: float = 1.0  # on their sines and cosines
    embedding_gain: float = 1.0
    logit_gain: float = 1.0
    dtype: torch.dtype = torch.float32  # of the logits. With 16 bits, int8 weights meet int16.
    rotates_neighbours: bool = False  # channel 2i turns with 2i + 1, not i with i + half a head
    cache_dtype: torch.dtype | None = None  # of keys and values, if not `dtype`

    @property
    def dim(self) -> int:
        return self.embedding.shape[1]

    @property
    def rotary(self) -> Rotary:
        return Rotary(self.frequencies, self.rotary_gain, self.rotates_neighbours)

    def check(self) -> None:
        Linear(self.embedding).check("embedding", None, None, may_reorder=False)
        self.rotary.check("frequencies")
        if self.dtype not in FLOAT_DTYPES:
            raise ValueError(f"dtype is {self.dtype}; use one of {FLOAT_DTYPES}")
        for number, block in enumerate(self.blocks):
            block.check(f"blocks[{number}]", self)
        self.norm.check("norm", self.dim)
        self.head.check("head", None, self.dim, may_reorder=False)
        if self.head.bias is not None and self.logit_gain != 1:
            raise ValueError("a head with a bias cannot have a logit_gain; multiply both by it")

    def states(self, batch: int, dtype: torch.dtype) -> list[State]:
        return [state for block in self.blocks for state in block.states(self, batch, dtype)]

    def plan(self, planner: Planner) -> None:
        total, normed, change = (planner.room(self.dim) for _ in range(3))
        stream = Stream(total, kept=0, change=change, gain=self.embedding_gain, normed=normed)
        look_up(planner, self.embedding, planner.ids, change)
        for block in self.blocks:
            with planner.block():
                stream = block.plan(planner, self, stream)
        if kept := planner.shape.kept:
            self.norm.plan_after_sum(planner, stream, kept, planner.kept, self.logit_gain)
            project(planner, normed, [self.head], [Logits()], kept)


def tensors_in(part: Any) -> Iterator[Tensor]:
    """The plain tensors that any part of a description holds."""
    if isinstance(part, QuantizedWeight):
        yield from tensors_in(part.stored)
    elif isinstance(part, Tensor):
        yield part
    elif isinstance(part, (tuple, list)):
        for member in part:
            yield from tensors_in(member)
