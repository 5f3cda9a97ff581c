"""The float model that an int8 one stands for: its modules, and its number of parameters."""

from functools import wraps
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ...quantized.tensor import QuantizedWeight
from .._compat import move_hooks
from . import _compat, experts
from .linear import Int8Dense


def quantized_parameters(module: nn.Module) -> dict[str, QuantizedWeight]:
    own = module.named_parameters(recurse=False)
    return {name: param for name, param in own if isinstance(param, QuantizedWeight)}


def is_int8(module: nn.Module) -> bool:
    """Whether it holds quantised weights itself, in that format or another."""
    is_ours = isinstance(module, Int8Dense) or experts.is_installed(module)
    return is_ours or bool(quantized_parameters(module))


def _float_layer(layer: Int8Dense, dtype: torch.dtype) -> nn.Module:
    sizes = layer.in_features, layer.out_features
    with torch.device("meta"):
        new = Conv1D(*sizes[::-1]) if layer.is_transposed else nn.Linear(*sizes)
    weight = layer.codes * layer.scales[:, None]
    new.weight = nn.Parameter((weight.T if layer.is_transposed else weight).to(dtype).contiguous())
    _compat.mark_loaded(new.weight)
    new.bias = layer.bias
    move_hooks(layer, new)
    return new.train(layer.training)


def restored(module: nn.Module, dtype: torch.dtype | None = None) -> nn.Module:
    """`module` with its int8 parts in float. It is changed in place, unless it is a layer."""
    if isinstance(module, Int8Dense):
        return _float_layer(module, dtype or module.weight_dtype)
    if experts.is_installed(module):
        experts.uninstall(module, dtype or experts.stand_ins(module)["down_proj"].dtype)
    for name, weight in quantized_parameters(module).items():
        values = weight.replace(dtype=dtype or weight.dtype).dequantize().contiguous()
        setattr(module, name, _compat.mark_loaded(nn.Parameter(values)))
    for name, child in module.named_children():
        setattr(module, name, restored(child, dtype))
    return module


def restore_model(model: Any, dtype: torch.dtype) -> None:
    ties = [tie for layer in model.modules() if isinstance(layer, Int8Dense) for tie in layer.ties]
    if dtype != model.dtype:
        nn.Module.to(model, dtype)  # transformers' own refuses for as long as it is quantised
        model.config.dtype = dtype
    restored(model, dtype)
    _compat.retie(model, ties)
    model.tie_weights()
    _compat.mark_float(model)


def _frozen_parameters(module: nn.Module) -> int:
    if isinstance(module, Int8Dense):
        return 0 if module.ties else module.codes.numel()
    if experts.is_installed(module):
        return sum(tensor.numel() for tensor in experts.stand_ins(module).values())
    return 0


_count_floats = PreTrainedModel.num_parameters


@wraps(_count_floats)
def _count_all(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    """Codes are buffers, which transformers does not count and has no hook for."""
    frozen = 0 if only_trainable else sum(map(_frozen_parameters, self.modules()))
    return _count_floats(self, only_trainable, *args, **kwargs) + frozen


PreTrainedModel.num_parameters = _count_all
