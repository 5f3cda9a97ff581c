"""Methods of transformers that would write to quantised weights.

None has a hook, so they are wrapped here. They behave as before for a float model.
"""

import warnings
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ...quantized.tensor import QuantizedWeight
from . import _compat, experts, floats, ties

_resize = PreTrainedModel.resize_token_embeddings
_PEFT_PREFIXES = ("", "base_model.", "base_model.model.")


def _changes_size(model: Any, tokens: int | None, multiple: int | None) -> bool:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    sizes = [len(end.weight) for end in ends if end is not None]
    wanted = sizes[0] if tokens is None else tokens
    if isinstance(multiple, int):
        wanted += -wanted % multiple
    return (tokens, multiple) != (None, None) and set(sizes) != {wanted}


@wraps(_resize)
def resize_token_embeddings(
    self: Any,
    new_num_tokens: int | None = None,
    pad_to_multiple_of: int | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if floats.holds_quantized(self) and _changes_size(self, new_num_tokens, pad_to_multiple_of):
        floats.thaw_embeddings(self, untied_head=True)
        vars(self)[floats.RESIZED] = True
    return _resize(self, new_num_tokens, pad_to_multiple_of, *args, **kwargs)


def _is_new(given: Any, own: Any) -> bool:
    """An int8 embedding's own state dict has float rows too."""
    is_int8 = isinstance(own, QuantizedWeight) and own.is_writable and own.dtype == given.dtype
    return given.shape == own.shape and not (is_int8 and torch.equal(given, own))


def _thaw_for_loading(model: Any, state: dict[str, Any], prefix: str) -> None:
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
            floats.thaw(module)


def _never_broadcast(model: Any) -> list[str]:
    """Every rank reads the same frozen weights, and may not be able to write to them."""
    names = [
        name for name, tensor in model.named_parameters() if isinstance(tensor, QuantizedWeight)
    ]
    return [prefix + name for prefix in _PEFT_PREFIXES for name in names]


QuantizedWeight.whole_models = (PreTrainedModel,)
PreTrainedModel.resize_token_embeddings = resize_token_embeddings
_compat.before_loading_state(_thaw_for_loading)
_compat.hide_from_data_parallel(_never_broadcast)
