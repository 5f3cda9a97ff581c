"""Thawing: giving quantised modules, in place, the float weights that they stand for."""

import copy
from typing import Any, TypeVar

import torch
from torch import nn

from ...quantized.tensor import QuantizedWeight
from ...runtime._compat import BUFFERS, PARAMETERS
from ..native import STATE
from . import _compat, experts
from .linear import Int8Dense

Module = TypeVar("Module", bound=nn.Module)
RESIZED = "_numbakern_resized"  # on a model whose vocabulary is no longer that of its file


def _quantized_parameters(module: nn.Module) -> dict[str, QuantizedWeight]:
    own = module.named_parameters(recurse=False)
    return {name: param for name, param in own if isinstance(param, QuantizedWeight)}


def is_quantized(module: nn.Module) -> bool:
    """Whether it holds such weights itself."""
    is_ours = isinstance(module, Int8Dense) or experts.is_installed(module)
    return is_ours or bool(_quantized_parameters(module))


def holds_quantized(module: nn.Module) -> bool:
    return any(map(is_quantized, module.modules()))


def count_hidden(model: nn.Module) -> int:
    """The float model's parameters that `parameters()` does not meet."""
    count = 0
    for module in model.modules():
        if isinstance(module, Int8Dense) and not module.ties:
            count += module.codes.numel()
        elif experts.is_installed(module):
            count += sum(tensor.numel() for tensor in experts.stand_ins(module).values())
    return count


def follow_dtype(model: nn.Module) -> None:
    """A loop that has cast all parameters has missed the weights that are not among them."""
    dtypes = {param.dtype for param in model.parameters() if param.is_floating_point()}
    if len(dtypes) != 1:
        return
    (dtype,) = dtypes
    for module in model.modules():
        if isinstance(module, Int8Dense):
            module.weight_dtype = dtype
        elif experts.is_installed(module):
            vars(module).update({k: v.to(dtype) for k, v in experts.stand_ins(module).items()})


def _expanded(weight: Any, dtype: torch.dtype | None, trains: bool) -> Any:
    values = weight.replace(dtype=dtype or weight.dtype).dequantize().contiguous()
    return _compat.mark_loaded(nn.Parameter(values, requires_grad=trains))


def thaw(module: Module, dtype: torch.dtype | None = None, trains: bool = False) -> Module:
    """With all that it holds. `trains` is the new parameters' `requires_grad`."""
    shared: dict[QuantizedWeight, Any] = {}  # a tensor is hashed by its identity
    for part in list(module.modules()):
        if isinstance(part, Int8Dense):
            part.become_float(_expanded(part.weight, dtype, trains))
        elif experts.is_installed(part):
            experts.uninstall(part, dtype, trains)
        for name, weight in _quantized_parameters(part).items():
            if weight not in shared:
                shared[weight] = _expanded(weight, dtype, trains)
            setattr(part, name, shared[weight])
    return module


def twin(layer: Module) -> Module:
    """A float32 copy of a dense layer or an embedding, which shares its bias."""
    other = copy.copy(layer)
    vars(other).update({name: dict(vars(layer)[name]) for name in (BUFFERS, PARAMETERS)})
    return thaw(other, torch.float32)


def thaw_embeddings(model: Any, untied_head: bool = False) -> None:
    """A head that the float model ties to its embedding shares that one's weight again."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    ties = head.ties if isinstance(head, Int8Dense) else ()
    is_shared = head is not None and getattr(head, "weight", None) is embedding.weight
    thaw(nn.ModuleList([embedding, *[head] * (bool(ties) or is_shared or untied_head)]))
    _compat.retie(model, ties)


def forget_decoder(model: nn.Module) -> None:
    """It would keep each replaced weight in memory until the model's next call."""
    for module in model.modules():
        if STATE in vars(module):
            vars(module)[STATE] = copy.copy(vars(module)[STATE])


def restore_model(model: Any, dtype: torch.dtype) -> None:
    forget_decoder(model)
    ties = [tie for layer in model.modules() if isinstance(layer, Int8Dense) for tie in layer.ties]
    if dtype != model.dtype:
        nn.Module.to(model, dtype)  # transformers' own refuses for as long as it is quantised
        model.config.dtype = dtype
    thaw(model, dtype, trains=not hasattr(model, "peft_config"))
    _compat.retie(model, ties)
    _compat.mark_float(model)
