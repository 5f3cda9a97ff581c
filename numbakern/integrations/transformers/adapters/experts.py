"""LoRA on quantised experts. PEFT's wrapper would add its adapter to all of them in every call.

It keeps its parameters, and so its files, but hands them down to our kernels as factors.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ....moe.adapters import Adapters
from ....quantized.low_rank import LowRank
from .. import experts
from . import _compat, factors


def is_on_quantized(layer: Any) -> bool:
    is_wrapper = _compat.is_a(layer, _compat.ON_PARAMETER)
    return is_wrapper and experts.is_installed(layer.get_base_layer())


def is_first(layer: Any) -> bool:
    return bool(layer.parameter_name == layer.get_base_layer().recipe.first)


def term(layer: Any, names: Sequence[str]) -> LowRank:
    _compat.check_layout_of_experts(layer)
    halves = layer.get_base_layer().recipe.halves if is_first(layer) else (slice(None),)
    return factors.stacked(layer, names, halves)


def with_those_of(layer: Any, adapters: Adapters | None) -> Adapters | None:
    """Wrappers are nested, one for each of the module's two parameters."""
    if not (names := factors.active(layer)):
        return adapters
    place = "first" if is_first(layer) else "last"
    return (adapters or Adapters())._replace(**{place: term(layer, names)})


def outline(module: Any, key: str) -> Tensor:
    """A tensor on the CPU, where PEFT is to put the adapter, that takes no memory."""
    shape, dtype = getattr(module, key).shape, module.int8.w2.dtype
    return torch.full((), torch.nan, dtype=dtype, device="cpu").expand(shape)
