"""The methods in which a quantised model differs from a float one of its class."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...quantized.tensor import QuantizedWeight
from ..subclassing import extend, restore
from . import delta_net, experts, floats, ties
from .adapters import layers, merging

_PEFT_PREFIXES = ("", "base_model.", "base_model.model.")


def _changes_size(model: Any, tokens: int | None, multiple: int | None) -> bool:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    sizes = [len(end.weight) for end in ends if end is not None]
    wanted = sizes[0] if tokens is None else tokens
    if isinstance(multiple, int):
        wanted += -wanted % multiple
    return (tokens, multiple) != (None, None) and set(sizes) != {wanted}


def _is_new(given: Any, own: Any) -> bool:
    """An int8 embedding's own state dict has float rows too."""
    is_int8 = isinstance(own, QuantizedWeight) and own.is_writable and own.dtype == given.dtype
    return given.shape == own.shape and not (is_int8 and torch.equal(given, own))


def _float_for_loading(model: Any, state: dict[str, Any], prefix: str) -> None:
    """A module that `load_state_dict` brings float weights for, as an adapter's file may."""
    if not floats.holds_quantized(model):
        return
    ties.before_loading(model, state, prefix)
    for name, module in list(model.named_modules(prefix=prefix.removesuffix("."))):
        key = "down_proj" if experts.is_installed(module) else "weight"
        given = state.get(f"{name}.{key}")
        is_float = type(given) in (Tensor, nn.Parameter) and given.is_floating_point()  # type: ignore[union-attr]
        if is_float and floats.is_quantized(module) and _is_new(given, getattr(module, key)):
            warnings.warn(
                "this state dict has float weights for quantised modules, which so become float",
                stacklevel=2,
            )
            floats.to_float(module)


class _NeverBroadcast:
    """Every rank reads the same frozen weights, and may not be able to write to them.

    Unlike a property, it lets a user set other names on the model.
    """

    def __get__(self, model: Any, _: Any = None) -> list[str]:
        params = () if model is None else model.named_parameters()
        names = [name for name, param in params if isinstance(param, QuantizedWeight)]
        return [prefix + name for prefix in _PEFT_PREFIXES for name in names]


def quantized_model(base: Any) -> type:
    class Model(base):
        _ddp_params_and_buffers_to_ignore = _NeverBroadcast()

        def requires_grad_(self, requires_grad: bool = True) -> Any:
            return floats.set_trainable(self, requires_grad)

        def resize_token_embeddings(
            self,
            new_num_tokens: int | None = None,
            pad_to_multiple_of: int | None = None,
            *args: Any,
            **kwargs: Any,
        ) -> Any:
            sizes = new_num_tokens, pad_to_multiple_of
            if floats.holds_quantized(self) and _changes_size(self, *sizes):
                floats.embeddings_to_float(self, untied_head=True)
                setattr(self, floats.RESIZED, True)
            return super().resize_token_embeddings(*sizes, *args, **kwargs)

        def _load_from_state_dict(self, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
            _float_for_loading(self, state, prefix)
            super()._load_from_state_dict(state, prefix, *args, **kwargs)

    return Model


def install(model: nn.Module) -> None:
    """On the model, the models and delta nets inside it, and PEFT's layers around our weights."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            extend(module, quantized_model)
    delta_net.install(model)
    layers.install(model)


def uninstall(model: nn.Module) -> None:
    for module in model.modules():
        restore(module)
        merging.forget(module)
