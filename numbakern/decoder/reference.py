"""The decoder in plain torch, with no cache: its specification, and the oracle of its tests.

Each record has its own formula, in the method `reference`. It computes in the dtype of its input.
In float64, weights are expanded and nothing is rounded.
"""

from typing import TYPE_CHECKING, NamedTuple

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


def logits(
    model: "Description",
    ids: Tensor,
    positions: Tensor,
    mask: Tensor,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    x = functional.embedding(ids, model.embedding).to(dtype) * model.embedding_gain  # [B, T, D]
    for block in model.blocks:
        x = block.reference(x, Context(model, ids, positions, mask))
    return model.head.reference(model.norm.reference(x)) * model.logit_gain
