"""What a decoder computes, as records that hold the weights. `reference.py` gives their meaning.

A model is a list of residual blocks. A new kind of block is one more record here, with its formula
in `reference.py`, its checks in `checks.py` and its loops in `blocks/`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quantized.low_rank import LowRank
from ..quantized.tensor import QuantizedWeight


class Linear(NamedTuple):
    """`weight` [out, in] is a `QuantizedWeight`, which also says how its inputs are rounded, or a
    float tensor.
    """

    weight: Tensor
    bias: Tensor | None = None
    low_rank: LowRank | None = None  # an adapter, unmerged


class Norm(NamedTuple):
    """RMS normalisation of each run of `len(weight)` values."""

    weight: Tensor
    eps: float = 1e-5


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


class FeedForward(NamedTuple):
    """down(activation(gate(x)) * up(x)), with the activations of `fused_experts`."""

    gate: Linear
    up: Linear
    down: Linear
    activation: str = "silu"
    limit: float | None = None


class Mixture(NamedTuple):
    """The `chosen` best experts, by the softmax of the router's logits, and any shared one."""

    router: Linear  # float or int8
    experts: FeedForward  # whose weights and biases are stacks, [E, ...]
    chosen: int
    renormalize: bool = True
    shared: FeedForward | None = None
    shared_gate: Linear | None = None  # [1, D]: the shared expert is weighted by its sigmoid


class Block(NamedTuple):
    """x += gain * body(norm(x))"""

    norm: Norm
    body: Attention | FeedForward | Mixture
    gain: float = 1.0


class Turns(NamedTuple):
    """Rotary positions that are looked up, for a model that has rounded or rescaled its own."""

    table: Tensor  # [positions, half a head's width, 2]: a cosine and a sine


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

    @property
    def head_dim(self) -> int:
        rotary = self.frequencies
        return 2 * (rotary.table.shape[1] if isinstance(rotary, Turns) else len(rotary))

    @property
    def attentions(self) -> list[Attention]:
        return [block.body for block in self.blocks if isinstance(block.body, Attention)]


def tensors_in(part: Any) -> Iterator[Tensor]:
    """The plain tensors that any part of a description holds."""
    if isinstance(part, QuantizedWeight):
        yield from tensors_in(part.stored)
    elif isinstance(part, Tensor):
        yield part
    elif isinstance(part, (tuple, list)):
        for member in part:
            yield from tensors_in(member)
