"""What the step and all its blocks share. Activations are float32 [rows, ...] in scratch memory."""

from typing import Annotated, Any, NamedTuple

import torch

from ..codegen import (
    Bytes,
    Floats,
    Table,
    View,
    address_of,
    call_at,
    elements,
    entry_of,
    inline,
    table,
)
from ..quantized.formats import INT8
from ..quantized.planning import Rounding
from ..quantized.weights import is_int8
from ..runtime.scratch import new_arena, take
from ..runtime.tensors import floats_of
from .checks import stored
from .description import Description, Linear, Norm
from .kernels.heads import Shelf
from .kernels.stream import NormJob


class Shape(NamedTuple):
    batch: int
    tokens: int  # of each sequence
    kept: int  # how many of the last of them get logits
    splits: int
    cache_dtype: torch.dtype


class Step(NamedTuple):
    """All that changes between two calls of one shape."""

    scratch: View
    past: int  # how many tokens are in the cache
    mask: Bytes  # [B, mask_stride], or null
    mask_stride: int
    shelves: Annotated[Any, Shelf]  # one for each attention
    logits: Floats


class Call(NamedTuple):
    """A block's function, or 0 for none, and its plan."""

    function: int
    plan: Table


@inline
def call(block: Call, step: int) -> None:
    call_at(block.function, (step, address_of(elements(block.plan))))


class Planner:
    """It lays out one shape of call, and keeps alive what the plans point to."""

    def __init__(self, model: Description, shape: Shape) -> None:
        self.model, self.shape, self.arena = model, shape, new_arena()
        self.rows, self.dim = shape.batch * shape.tokens, model.embedding.shape[1]
        self.turns, self.attentions = self.room(model.head_dim), 0
        self.held: list[Any] = []

    def room(self, width: int) -> int:
        return take(self.arena, 4 * self.rows * width)

    def table(self, *records: Any) -> Table:
        self.held.append(records)
        return table(*records)

    def call(self, function: Any, plan: Any) -> Call:
        return Call(entry_of(function, 2), self.table(plan))

    def rounding(self, layer: Linear) -> Rounding:
        wish = getattr(layer.weight, "activation_dtype", None)
        return Rounding(self.model.dtype.itemsize, is_int8(wish, stored(layer).format is not INT8))


def norm_job(layer: Norm, values: int, out: int) -> NormJob:
    """With offsets for its pointers, which `within` makes whole."""
    return NormJob(
        stream=values,
        kept=0,
        change=values,
        gain=1.0,
        weight=floats_of(layer.weight),
        eps=layer.eps,
        out=out,
        out_gain=1.0,
        width=len(layer.weight),
        last=1,
        of_each=1,
    )
