"""Adding an adapter: PEFT sees the float model's parameters, and what it changes turns float."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from ....quantized.read_only import ReadOnlyError
from ...subclassing import extend
from .. import experts, floats, methods
from . import _compat, layers
from .experts import outline

# The first takes no subclass of Linear, and the second writes to the weight in every call.
_NEED_FLOATS = ("GLORA", "PACA")
_to_float = _compat.with_real_parameters(floats.to_float)
_embeddings_to_float = _compat.with_real_parameters(floats.embeddings_to_float)


@contextmanager
def _experts_as_parameters(model: Any) -> Iterator[None]:
    hidden = [
        (module, key, tensor)
        for module in model.modules()
        if experts.is_installed(module)
        for key, tensor in experts.stand_ins(module).items()
    ]
    for module, key, _ in hidden:
        setattr(module, key, nn.Parameter(outline(module, key), requires_grad=False))
    try:
        yield
    finally:
        for module, key, tensor in hidden:
            if experts.is_installed(module):
                delattr(module, key)
                setattr(module, key, tensor)
                module.int8.freeze_biases()  # which PEFT picks by name


def _unfreeze_what_is_trained_whole(model: Any, config: Any) -> None:
    """Parameters that PEFT adds to in each call, and embeddings whose ties it follows."""
    targets = tuple(f".{name}" for name in getattr(config, "target_parameters", None) or ())
    for name, module in model.named_modules():
        if experts.is_installed(module):
            keys = [key for key in experts.stand_ins(module) if key.endswith("_bias")]
        else:
            keys = ["weight"] if floats.is_quantized(module) else []
        if any(f".{name}.{key}".replace(".base_layer", "").endswith(targets) for key in keys):
            _to_float(module)
    follows_ties = config.peft_type == "TRAINABLE_TOKENS" or any(
        getattr(config, name, None) for name in ("trainable_token_indices", "ensure_weight_tying")
    )
    if follows_ties and hasattr(model, "get_input_embeddings"):
        _embeddings_to_float(model)


def _floats_to_write(create: Any) -> Any:
    """Which methods and initialisations rewrite a weight is found out by letting them try."""

    def create_layer(config: Any, adapter: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        if config.peft_type in _NEED_FLOATS:
            _to_float(target)
        random_state = torch.get_rng_state()
        try:
            return create(config, adapter, target, *args, **kwargs)
        except ReadOnlyError:
            start = getattr(config, "init_lora_weights", None)
        cause = f"init_lora_weights={start!r}" if isinstance(start, str) else type(config).__name__
        warnings.warn(
            f"{cause} rewrites the weights that it adapts, so those become float, and take the "
            "memory of the float model's",
            stacklevel=2,
        )
        _to_float(target)
        torch.set_rng_state(random_state)
        return create(config, adapter, target, *args, **kwargs)

    return create_layer


def _unfreeze_copies(model: Any) -> None:
    """An adapter that is a copy of a module, as in LayerNorm tuning, needs float weights."""
    for layer in filter(_compat.is_wrapper, list(model.modules())):
        for name, child in layer.named_children():
            if name in layer.adapter_layer_names and isinstance(child, nn.ModuleDict):
                for adapter, copy in child.items():
                    if floats.holds_quantized(copy):
                        _to_float(copy).requires_grad_(adapter in layer.active_adapters)


def preparing(own: Any) -> Any:
    @wraps(own)
    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        if not floats.holds_quantized(model):
            return own(self, model, adapter_name, *args, **kwargs)
        _unfreeze_what_is_trained_whole(model, self.peft_config[adapter_name])
        try:
            with _experts_as_parameters(model), _compat.each_replacement(self, _floats_to_write):
                result = own(self, model, adapter_name, *args, **kwargs)
        except ValueError:
            _compat.forget_first_adapter(model)
            raise
        finally:
            extend(self, layers.tuner)
            methods.install(model)
        _unfreeze_copies(model)
        return result

    return inject_adapter


def copying_floats(own: Any) -> Any:
    """`modules_to_save` trains a copy of a module, also where no adapter is injected."""

    @wraps(own)
    def update(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> Any:
        result = own(self, adapter_name, *args, **kwargs)
        if floats.holds_quantized(saved := self.modules_to_save[adapter_name]):
            _to_float(saved).requires_grad_(adapter_name == self.active_adapter)
        return result

    return update
