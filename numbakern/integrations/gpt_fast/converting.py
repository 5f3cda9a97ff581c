"""Swapping a model's layers for ours."""

import torch
from torch import nn

from ...moe import MoEFeedForward
from ...quantized.linear import Int8Linear
from .._compat import move_hooks
from .forward import install


def _replacement(module: nn.Module, activation_dtype: torch.dtype | None) -> nn.Module | None:
    if isinstance(module, (MoEFeedForward, Int8Linear)):
        return module
    if all(hasattr(module, name) for name in ("gate", "cond_ffn", "num_activated_experts")):
        return MoEFeedForward.from_module(module, activation_dtype=activation_dtype)
    weight, scales = getattr(module, "weight", None), getattr(module, "scales", None)
    if not (isinstance(weight, torch.Tensor) and isinstance(scales, torch.Tensor)):
        return None
    if weight.dtype is not torch.int8 or weight.dim() != 2 or isinstance(module, nn.Embedding):
        return None
    layer = Int8Linear._sharing(weight, scales, getattr(module, "bias", None), activation_dtype)
    return layer.train(module.training)


def _keep_hooks(old: nn.Module, new: nn.Module) -> None:
    if new is not old:
        move_hooks(old, new)
        for name, child in new.named_children():
            _keep_hooks(getattr(old, name), child)


def convert(model: nn.Module, *, activation_dtype: torch.dtype | None = None) -> nn.Module:
    """Swap a model's MoE and int8 linear layers for ours, in place, and return the model.

    int8 weights are shared, so a memory-mapped checkpoint stays mapped. Float experts are
    quantised, and float linear layers stay. Hooks move to the new modules, and their handles still
    work. A model with nothing to swap raises ValueError.

    gpt-fast's Mixtral then runs on the native decoder whenever no gradient is needed.
    """
    swaps: list[tuple[nn.Module, str, nn.Module]] = []

    def visit(parent: nn.Module) -> None:
        for name, child in parent._modules.items():
            if child is not None and (new := _replacement(child, activation_dtype)) is not None:
                swaps.append((parent, name, new))
            elif child is not None:
                visit(child)

    visit(model)
    if not swaps:
        raise ValueError(
            "model holds no MoE or int8 linear layer of gpt-fast's kind; load an int8 checkpoint "
            "first, or for a single layer use MoEFeedForward.from_module"
        )
    for parent, name, new in swaps:
        _keep_hooks(getattr(parent, name), new)
        setattr(parent, name, new)
    install(model)
    return model
