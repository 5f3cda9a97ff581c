"""A LoRA layer's weights as one `LowRank`, by operations that gradients pass back through.

For E experts and rank r, PEFT keeps lora_A as [(E r), in] and lora_B as [out, (r E)]. One expert's
lora_B is so spread over every cache line, and the kernels get a copy that is [E, r, out].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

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
        a, b = (getattr(layer, part)[name].weight.float() for part in ("lora_A", "lora_B"))
        b = b.T.unflatten(0, (-1, experts)).transpose(0, 1)
        firsts.append(a.unflatten(0, (experts, -1)))
        seconds.append(torch.cat([b[..., half] for half in halves], -1).mul_(layer.scaling[name]))
    return LowRank(_joined(firsts, 1), _joined(seconds, 1))
