"""Giving quantised modules, in place, the float weights that they stand for."""

import copy
import warnings
from typing import Any, TypeVar

import torch
from torch import nn

from ...moe.layer import Int8Experts
from ...quantized.linear import Dense
from ...quantized.tensor import QuantizedWeight
from ...runtime._compat import PARAMETERS
from ..native import STATE
from . import _compat, experts, ties
from .linear import make_float

Module = TypeVar("Module", bound=nn.Module)
RESIZED = "_numbakern_resized"  # on a model whose vocabulary is no longer that of its file


def _quantized_parameters(module: nn.Module) -> list[QuantizedWeight]:
    own = () if isinstance(module, Int8Experts) else vars(module)[PARAMETERS].values()
    return [param for param in own if isinstance(param, QuantizedWeight)]


def is_quantized(module: nn.Module) -> bool:
    """Whether it holds such weights itself, or for experts in its child."""
    return experts.is_installed(module) or bool(_quantized_parameters(module))


def holds_quantized(module: nn.Module) -> bool:
    return any(isinstance(param, QuantizedWeight) for param in module.parameters())


def set_trainable(model: Module, requires_grad: bool) -> Module:
    """`requires_grad_` for a whole model, which in float might not fit in memory."""
    if requires_grad and holds_quantized(model):
        warnings.warn(
            "requires_grad_() on a whole model leaves its quantised weights frozen; to train some, "
            "call it on their modules, and to train all, call dequantize() first",
            stacklevel=3,
        )
    for param in model.parameters():
        if not isinstance(param, QuantizedWeight):
            param.requires_grad_(requires_grad)
    return model


def to_float(module: Module, dtype: torch.dtype | None = None, trains: bool = False) -> Module:
    """With all that it holds, and what is tied to that. `trains` is their `requires_grad`."""
    for part in list(module.modules()):
        if experts.is_installed(part):
            experts.uninstall(part, dtype, trains)
        for weight in _quantized_parameters(part):
            weight.become(weight.to(dtype or weight.dtype).dequantize().contiguous(), trains)
            _compat.mark_loaded(weight)
        if isinstance(part, Dense):
            make_float(part)
    return module


def twin(layer: Any) -> Any:
    """A float32 copy of a dense layer or an embedding, which shares its bias."""
    other = object.__new__(type(layer))
    own = vars(layer)[PARAMETERS] | {"weight": nn.Parameter(layer.weight, requires_grad=False)}
    vars(other).update(vars(layer) | {PARAMETERS: own})
    return to_float(other, torch.float32)


def embeddings_to_float(model: Any, untied_head: bool = False) -> None:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_tied = getattr(head, "weight", None) is embedding.weight
    to_float(nn.ModuleList([embedding, *[head] * (is_tied or untied_head)]))


def forget_decoder(model: nn.Module) -> None:
    """It would keep each replaced weight in memory until the model's next call."""
    for module in model.modules():
        if STATE in vars(module):
            vars(module)[STATE] = copy.copy(vars(module)[STATE])


def restore_model(model: Any, dtype: torch.dtype) -> None:
    forget_decoder(model)
    if dtype != model.dtype:
        nn.Module.to(model, dtype)  # transformers' own refuses for as long as it is quantised
        model.config.dtype = dtype
    to_float(model, dtype, trains=not hasattr(model, "peft_config"))
    ties.forget(model)
    _compat.mark_float(model)
