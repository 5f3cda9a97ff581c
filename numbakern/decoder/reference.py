"""The decoder in plain torch, with no cache: its specification, and the oracle of its tests.

Each record has its own formula, in the method `reference`. It computes in the dtype of its input.
In float64, weights are expanded and nothing is rounded.
"""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

if TYPE_CHECKING:
    from .description import Description


class Context(NamedTuple):
    """What a block may need beside its input."""

    model: "Description"
    ids: Tensor  # [B, T]
    positions: Tensor  # [B, T]
    mask: Tensor  # bool [B, T]
    left: dict[int, Any]  # what blocks have left for later ones, by their ids


def logits(
    model: "Description",
    ids: Tensor,
    positions: Tensor,
    mask: Tensor,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    x = functional.embedding(ids, model.embedding).to(dtype) * model.embedding_gain  # [B, T, D]
    x, context = x.repeat(1, 1, model.streams), Context(model, ids, positions, mask, {})
    for block in model.blocks:
        x = block.reference(x, context)
    x = model.head.reference(model.norm.reference(x)) * model.logit_gain
    return (x / model.logit_cap).tanh() * model.logit_cap if model.logit_cap else x
