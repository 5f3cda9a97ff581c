"""An adapter's file holds floats alone, so that it suits every form of its model.

The model's own file holds no trace of an adapter that is gone.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from ....quantized.tensor import QuantizedWeight
from .._compat import within_adapters
from ..floats import RESIZED, holds_quantized
from ._compat import is_wrapper


@contextmanager
def without_empty_layers(model: Any) -> Iterator[None]:
    """PEFT's layers outlive their last adapter, and would put `base_layer` into the names."""
    places = [
        (parent, name, layer, within_adapters(layer))
        for parent in model.modules()
        for name, layer in parent.named_children()
        if is_wrapper(layer)
    ]
    if places and getattr(model, "peft_config", None):
        warnings.warn(
            "this model has adapters, so its tensors are saved under PEFT's names, which "
            "from_pretrained refuses; save the PeftModel, or call merge_and_unload() or unload() "
            "first",
            stacklevel=2,
        )
        places = []
    for parent, name, _, module in places:
        setattr(parent, name, module)
    try:
        yield
    finally:
        for parent, name, layer, _ in places:
            setattr(parent, name, layer)


def reading_codes(own: Any) -> Any:
    """An older file may hold the int8 form of a module in `modules_to_save`."""

    @wraps(own)
    def load_weights(*args: Any, **kwargs: Any) -> Any:
        weights = own(*args, **kwargs)
        for name in [key.removesuffix(".codes") for key in weights if key.endswith(".codes")]:
            if f"{name}.scales" in weights and not name.endswith(".base_layer"):
                codes, scales = weights.pop(f"{name}.codes"), weights.pop(f"{name}.scales")
                weights[f"{name}.weight"] = codes * scales[:, None]
        return weights

    return load_weights


def leaving_out_frozen(own: Any) -> Any:
    """PEFT saves an adapted head or embedding too, in case it was resized. That makes it float.

    Otherwise it finds out about resizing from the model's config.json, which a GGUF file lacks.
    """

    @wraps(own)
    def state_dict(model: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("save_embedding_layers", "auto") == "auto" and getattr(model, RESIZED, False):
            kwargs["save_embedding_layers"] = True
        state = own(model, *args, **kwargs)
        if not holds_quantized(model):
            return state
        params = model.named_parameters(remove_duplicate=False)
        frozen = {name for name, param in params if isinstance(param, QuantizedWeight)}
        return {
            key: tensor
            for key, tensor in state.items()
            if key not in frozen
            and not isinstance(tensor, QuantizedWeight)
            and key.removesuffix(".codes").removesuffix(".scales") + ".codes" not in state
        }

    return state_dict
