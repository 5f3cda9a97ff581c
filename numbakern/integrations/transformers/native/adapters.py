"""Seeing through PEFT's layers: the module inside, and the low-rank terms that are added to it."""

from typing import Any

from torch import Tensor, nn

from ....moe.adapters import Adapters
from ....quantized.low_rank import LowRank
from ...native import Unsupported
from ..adapters import experts, factors
from ..adapters._compat import ON_LINEAR, ON_PARAMETER, TRAINED_COPY, is_a, is_wrapper
from . import _compat


def _inside(layer: Any) -> Any:
    if not is_a(layer, TRAINED_COPY):
        return layer.base_layer
    names = layer.active_adapters
    is_used = names and not layer.disable_adapters and set(names) <= set(layer.modules_to_save)
    return layer.modules_to_save[names[0]] if is_used else layer.original_module


def unwrapped(module: Any) -> Any:
    return unwrapped(_inside(module)) if is_wrapper(module) else module


def _lora_layers(module: Any) -> list[Any]:
    """Those around a module that add something to it."""
    if not is_wrapper(module):
        return []
    adds = not is_a(module, TRAINED_COPY) and factors.active(module)
    return [module] * bool(adds) + _lora_layers(_inside(module))


def _check_adapter(where: str, layer: Any, name: str) -> None:
    dropout, a, b = parts = layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name]
    is_plain = type(a) is type(b) is nn.Linear and a.bias is None and b.bias is None
    if not is_plain or name in layer.lora_variant or isinstance(layer.scaling[name], Tensor):
        raise Unsupported(f"{where} has a variant of LoRA that the decoder does not know")
    if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training):
        raise Unsupported(f"{where} has dropout in training mode; call model.eval()")
    if any(map(_compat.has_users_hooks, parts)):
        raise Unsupported(f"the adapter of {where} has a hook, or a forward of its own")


def check(where: str, module: Any) -> None:
    """Raises Unsupported unless all that is around a module is plain LoRA, or a trained copy."""
    if not is_wrapper(module):
        return
    if not any(is_a(module, kind) for kind in (ON_LINEAR, ON_PARAMETER, TRAINED_COPY)):
        kind = type(module)
        raise Unsupported(f"{where} is a {kind.__module__}.{kind.__name__}, and not plain LoRA")
    if _compat.has_users_hooks(module) or not _compat.is_original(type(module).forward):
        raise Unsupported(f"{where} has a hook, or a forward of its own")
    if not is_a(module, TRAINED_COPY):
        if module.merged and module.disable_adapters:
            raise Unsupported(f"{where} has yet to be unmerged")
        for name in factors.active(module):
            _check_adapter(where, module, name)
    check(where, _inside(module))


def is_adapted(module: Any) -> bool:
    return bool(_lora_layers(module))


def of_dense(module: Any) -> LowRank | None:
    if not (layers := _lora_layers(module)):
        return None
    if len(layers) > 1 or getattr(layers[0], "parameter_name", "weight") != "weight":
        raise Unsupported("a layer has adapters on other parameters than its weight")
    a, b = factors.stacked(layers[0], factors.active(layers[0]))
    return LowRank(a[0], b[0])


def of_experts(module: Any) -> tuple[LowRank | None, ...]:
    """For W1, W2 and W3."""
    found = None
    for layer in _lora_layers(module):
        found = experts.with_those_of(layer, found)
    first, last = found or Adapters()
    gate, up = (LowRank(first.a, b) for b in first.b.chunk(2, -1)) if first else (None, None)
    return gate, last, up


def copied_from(model: nn.Module) -> list[Tensor]:
    """The tensors that a description holds copies of: factors, and routers that have some."""
    found: list[Any] = []
    for layer in model.modules():
        if is_a(layer, ON_LINEAR) or is_a(layer, ON_PARAMETER):
            sides: Any = layer.lora_A, layer.lora_B
            found += [
                p for n in factors.active(layer) for side in sides for p in side[n].parameters()
            ]
            if hasattr(router := unwrapped(layer), "top_k"):
                found.append(router.weight)
    return found
