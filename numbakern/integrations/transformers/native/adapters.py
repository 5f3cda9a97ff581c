"""Seeing through PEFT's layers: the module inside, and the low-rank terms that are added to it."""

from typing import Any

from torch import Tensor, nn

from ...native import Unsupported
from ...native.live import Live
from ...subclassing import own_class
from ..adapters import factors
from ..adapters._compat import ON_LINEAR, ON_PARAMETER, TRAINED_COPY, is_a, is_wrapper
from . import _compat


def _trained_copy(layer: Any) -> Any:
    names = layer.active_adapters
    is_used = names and not layer.disable_adapters and set(names) <= set(layer.modules_to_save)
    return layer.modules_to_save[names[0]] if is_used else layer.original_module


def _factors(where: str, layer: Any, name: str) -> tuple[Tensor, Tensor]:
    dropout, a, b = parts = layer.lora_dropout[name], layer.lora_A[name], layer.lora_B[name]
    is_plain = type(a) is type(b) is nn.Linear and a.bias is None and b.bias is None
    if not is_plain or name in layer.lora_variant or isinstance(layer.scaling[name], Tensor):
        raise Unsupported(f"{where} has a variant of LoRA that the decoder does not know")
    if type(dropout) is not nn.Identity and (type(dropout) is not nn.Dropout or dropout.training):
        raise Unsupported(f"{where} has dropout in training mode; call model.eval()")
    if any(map(_compat.has_users_hooks, parts)):
        raise Unsupported(f"the adapter of {where} has a hook, or a forward of its own")
    return a.weight, b.weight


def gather(live: Live, where: str, layer: Any) -> Any:
    """Add the terms around a module, and return it. Only plain LoRA or a copy may be around it."""
    if not is_wrapper(layer):
        return layer
    if not any(is_a(layer, kind) for kind in (ON_LINEAR, ON_PARAMETER, TRAINED_COPY)):
        kind = type(layer)
        raise Unsupported(f"{where} is a {kind.__module__}.{kind.__name__}, and not plain LoRA")
    if _compat.has_users_hooks(layer) or not _compat.is_original(own_class(layer).forward):
        raise Unsupported(f"{where} has a hook, or a forward of its own")
    if is_a(layer, TRAINED_COPY):
        return gather(live, where, _trained_copy(layer))
    if layer.merged and layer.disable_adapters:
        raise Unsupported(f"{where} has yet to be unmerged")
    if names := factors.active(layer):
        key = f"{where}.{getattr(layer, 'parameter_name', 'weight')}".removesuffix(".weight")
        if key in live.terms:
            raise Unsupported(f"{key} has two layers of adapters")
        live.sources += [weight for name in names for weight in _factors(where, layer, name)]
        live.terms[key] = factors.stacked(layer, names)
    return gather(live, where, layer.base_layer)
