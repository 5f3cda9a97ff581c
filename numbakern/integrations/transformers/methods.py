"""Methods of transformers and torch that would miss or mishandle quantised weights.

None has a hook, so they are wrapped here. They behave as before for a float model.
"""

import warnings
from functools import wraps
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from ...quantized.tensor import QuantizedWeight
from . import _compat, experts, floats

_count = PreTrainedModel.num_parameters
_resize = PreTrainedModel.resize_token_embeddings
_set_requires_grad = nn.Module.requires_grad_
_PEFT_PREFIXES = ("", "base_model.", "base_model.model.")


@wraps(_count)
def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    frozen = 0 if only_trainable else floats.count_hidden(self)
    return _count(self, only_trainable, *args, **kwargs) + frozen


@wraps(_resize)
def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
    if any(value is not None for value in (*args, *kwargs.values())) and floats.holds_quantized(
        self
    ):
        floats.thaw_embeddings(self, untied_head=True)
        vars(self)[floats.RESIZED] = True
    return _resize(self, *args, **kwargs)


@wraps(_set_requires_grad)
def requires_grad_(self: nn.Module, requires_grad: bool = True) -> Any:
    """A part of a model thaws. A whole one does not, since it might then not fit in memory."""
    if not requires_grad or not floats.holds_quantized(self):
        return _set_requires_grad(self, requires_grad)
    if not any(isinstance(module, PreTrainedModel) for module in self.modules()):
        floats.follow_dtype(self)
        for param in self.parameters():  # in place, so that what is tied to it follows
            param.requires_grad_()
        return _set_requires_grad(floats.thaw(self))
    warnings.warn(
        "requires_grad_() on a whole model leaves its quantised weights frozen; to train some, "
        "call it on their modules, and to train all, call dequantize() first",
        stacklevel=2,
    )
    for param in self.parameters():
        if not isinstance(param, QuantizedWeight):
            param.requires_grad_()
    return self


def _thaw_for_loading(model: Any, state: dict[str, Any], prefix: str) -> None:
    """A module that `load_state_dict` brings float weights for, as an adapter's file may."""
    for name, module in list(model.named_modules(prefix=prefix.removesuffix("."))):
        key = "down_proj" if experts.is_installed(module) else "weight"
        given = state.get(f"{name}.{key}")
        is_float = type(given) in (Tensor, nn.Parameter) and given.is_floating_point()  # type: ignore[union-attr]
        if is_float and floats.is_quantized(module) and given.shape == getattr(module, key).shape:  # type: ignore[union-attr]
            warnings.warn(
                "this state dict has float weights for quantised modules, which so become float",
                stacklevel=2,
            )
            floats.thaw(module)


def _never_broadcast(model: Any) -> list[str]:
    """Every rank reads the same frozen weights, and may not be able to write to them."""
    names = [
        name
        for name, tensor in (*model.named_parameters(), *model.named_buffers())
        if isinstance(tensor, QuantizedWeight)
    ]
    return [prefix + name for prefix in _PEFT_PREFIXES for name in names]


PreTrainedModel.num_parameters = num_parameters
PreTrainedModel.resize_token_embeddings = resize_token_embeddings
nn.Module.requires_grad_ = requires_grad_  # type: ignore[method-assign]
_compat.before_loading_state(_thaw_for_loading)
_compat.hide_from_data_parallel(_never_broadcast)
