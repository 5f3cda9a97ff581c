"""Which layers to compare with a model's own, and how closely."""

from typing import Any

import torch
from torch import Tensor

from ...decoder import Block, Description
from .forward import Unsupported

# Both sides round in the model's dtype, and to 8 bits before a block format, in their own order.
TOLERANCES = {torch.float32: 0.02, torch.float16: 0.03, torch.bfloat16: 0.08}


def _outline(part: Any) -> Any:
    """A part of a description without its numbers, so that layers of one kind are equal."""
    if isinstance(part, Tensor):
        return part.shape
    return (type(part), *map(_outline, part)) if isinstance(part, tuple) else part


def one_of_each_kind(description: Description) -> dict[int, tuple[Block, Block]]:
    """Layers by their numbers. A layer is attention and the block after it."""
    pairs = list(zip(description.blocks[::2], description.blocks[1::2], strict=True))
    kinds = {_outline(pair): number for number, pair in reversed(list(enumerate(pairs)))}
    return {number: pairs[number] for number in sorted(kinds.values())}


def check_close(name: str, ours: Tensor, theirs: Tensor, before: Tensor | float = 0.0) -> None:
    """The error is measured against what has been added to `before`."""
    noise = torch.finfo(theirs.dtype).eps * theirs.float().norm()
    allowed = TOLERANCES[theirs.dtype] * (theirs - before).float().norm() + noise
    if ours.shape != theirs.shape or not (ours - theirs).float().norm() <= allowed:
        raise Unsupported(f"{name} computes something else than the decoder's")
