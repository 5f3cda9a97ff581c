"""A LoRA layer's weights as one `LowRank`, by operations that gradients pass back through."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....models.adapter import low_rank
from ....quantized.low_rank import LowRank


def active(layer: Any) -> list[str]:
    """The adapters that a call of `layer` adds."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim)


def stacked(layer: Any, names: Sequence[str], halves: Sequence[slice] = (slice(None),)) -> LowRank:
    """The sum of these adapters, with a size for the experts, and the outputs in `halves`."""
    experts, firsts, seconds = getattr(layer, "num_experts", 1), [], []
    for name in names:
        weights = layer.lora_A[name].weight, layer.lora_B[name].weight
        a, b = low_rank(*weights, layer.scaling[name], experts)
        firsts.append(a)
        seconds.append(_joined([b[..., half] for half in halves], -1))
    return LowRank(_joined(firsts, 1), _joined(seconds, 1))
