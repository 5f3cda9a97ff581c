"""What a decoder computes: an embedding, a list of residual blocks, and a head."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..quantized.stored import check_rows
from ..quantized.tensor import QuantizedWeight
from ..runtime.tensors import FLOAT_DTYPES
from .blocks.linear import Linear, look_up, project
from .blocks.ngrams import NGrams
from .blocks.norm import Norm, NormJob, Stream, norm_kernel
from .blocks.rotary import Rotary, Turns
from .blocks.streams import Mixer, StreamsBlock
from .cache import State
from .kernels.elements import apply, capped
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
    """x = (x + gain * body(norm(x))) * scale"""

    norm: Norm | None
    body: Body
    gain: float = 1.0
    scale: Tensor | None = None  # [1]

    def check(self, name: str, model: "Description") -> None:
        if self.norm:
            self.norm.check(f"{name}.norm", model.dim)
        if self.scale is not None:
            check_rows(f"{name}.scale", self.scale, FLOAT_DTYPES, (1,))
        if not hasattr(self.body, "plan"):
            raise TypeError(
                f"{name}.body is a {type(self.body).__name__}; give a record of numbakern.decoder, "
                "such as an Attention"
            )
        self.body.check(name, model)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return self.body.states(model, batch, dtype)

    def plan(self, planner: Planner, model: "Description", stream: Stream) -> Stream:
        if self.norm:
            self.norm.plan_after_sum(planner, stream)
        else:
            planner.each(
                norm_kernel, stream.summed(NormJob(stream.total, 0, model.dim)), planner.rows
            )
        self.body.plan(planner, model, stream.normed if self.norm else stream.total, stream.change)
        return stream._replace(kept=stream.total, gain=self.gain, scale=self.scale)

    def reference(self, x: Tensor, context: Context) -> Tensor:
        x = x + self.gain * self.body.reference(self.norm.reference(x) if self.norm else x, context)
        return x if self.scale is None else x * self.scale


class Description(NamedTuple):
    embedding: Tensor  # [vocabulary, D]
    blocks: tuple[Block | StreamsBlock | NGrams, ...]
    norm: Norm | Mixer
    head: Linear
    frequencies: Tensor | Turns  # of the rotary positions, in radians: [half a head's width]
    rotary_gain: float = 1.0  # on their sines and cosines
    embedding_gain: float = 1.0
    logit_gain: float = 1.0
    dtype: torch.dtype = torch.float32  # of the logits. With 16 bits, int8 weights meet int16.
    rotates_neighbours: bool = False  # channel 2i turns with 2i + 1, not i with i + half a head
    cache_dtype: torch.dtype | None = None  # of keys and values, if not `dtype`
    long_frequencies: Tensor | None = None  # for a whole sequence, once it is longer than
    long_after: int = 0  # so many tokens
    logit_cap: float | None = None  # which they approach by a tanh

    @property
    def dim(self) -> int:
        return self.embedding.shape[1]

    @property
    def streams(self) -> int:
        return self.norm.streams if isinstance(self.norm, Mixer) else 1

    @property
    def rotary(self) -> Rotary:
        long = self.long_frequencies, self.long_after
        return Rotary(self.frequencies, self.rotary_gain, self.rotates_neighbours, *long)

    def check(self) -> None:
        Linear(self.embedding).check("embedding", None, None, may_reorder=False)
        self.rotary.check("frequencies")
        if self.dtype not in FLOAT_DTYPES:
            raise ValueError(f"dtype is {self.dtype}; use one of {FLOAT_DTYPES}")
        for number, block in enumerate(self.blocks):
            block.check(f"blocks[{number}]", self)
        if isinstance(self.norm, Mixer):
            self.norm.check("norm", self.dim, self.streams)
        else:
            self.norm.check("norm", self.dim)
        if self.logit_cap is not None and not self.logit_cap > 0:
            raise ValueError(f"logit_cap is {self.logit_cap!r}; use a positive number, or None")
        if any(isinstance(block, Block) == isinstance(self.norm, Mixer) for block in self.blocks):
            raise ValueError("a Mixer as the norm goes with StreamsBlocks, and a Norm with Blocks")
        self.head.check("head", None, self.dim, may_reorder=False)
        if self.head.bias is not None and self.logit_gain != 1:
            raise ValueError("a head with a bias cannot have a logit_gain; multiply both by it")

    def states(self, batch: int, dtype: torch.dtype) -> list[State]:
        return [state for block in self.blocks for state in block.states(self, batch, dtype)]

    def plan(self, planner: Planner) -> None:
        stream = Stream(
            total=planner.room(self.streams * self.dim),
            kept=0,
            change=planner.room(self.dim),
            gain=self.embedding_gain,
            normed=planner.room(self.dim),
            shares=planner.room(self.streams),
        )
        look_up(planner, self.embedding, planner.ids, stream.change, planner.rows)
        # After the last state, a token bears on no other, and matters only if it gets logits.
        has_state = [bool(block.states(self, 1, self.dtype)) for block in self.blocks]
        last = max((number + 1 for number, flag in enumerate(has_state) if flag), default=0)
        stream = self._plan_blocks(planner, self.blocks[:last], stream)
        if not planner.shape.kept:
            return
        if planner.shape.kept < planner.rows:
            stream = stream.narrowed(planner, self.dim, self.streams)
        stream = self._plan_blocks(planner, self.blocks[last:], stream)
        self.norm.plan_after_sum(planner, stream, self.logit_gain)
        project(planner, stream.normed, [self.head], [Logits()])
        if self.logit_cap:
            size = planner.rows * self.head.width
            apply(planner, capped, Logits(), Logits(), size, self.logit_cap)

    def _plan_blocks(self, planner: Planner, blocks: tuple[Any, ...], stream: Stream) -> Stream:
        for block in blocks:
            with planner.block():
                stream = block.plan(planner, self, stream)
        return stream


def tensors_in(part: Any) -> Iterator[Tensor]:
    """The plain tensors that any part of a description holds."""
    if isinstance(part, QuantizedWeight):
        yield from tensors_in(part.stored)
    elif isinstance(part, Tensor):
        yield part
    elif isinstance(part, (tuple, list)):
        for member in part:
            yield from tensors_in(member)
