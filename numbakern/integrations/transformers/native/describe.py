"""A transformers model as a `Description`, if it is still what its config would build."""

import copy
from typing import Any

import torch
from torch import nn

from ....decoder import Description
from ....models import families
from ....models.parts import EMBEDDING
from ....quantized.linear import Int8Linear
from ...native import Unsupported
from ...native.live import Live
from ...subclassing import own_class
from .. import experts
from . import _compat, adapters

_PLAIN = (int, float, str, list, tuple, type(None))
# Attributes that follow settings which people change on a loaded model, and that change no logit.
_IDLE = {"training", "padding_idx", "vocab_size", "name_or_path", "gradient_checkpointing"}
_IDLE |= {"attention_dropout", "jitter_noise", "router_aux_loss_coef", "loss_type"}
_IDLE |= {"max_seq_len_cached", "original_max_seq_len", "in_features", "out_features"}


def _check(where: str, module: Any, blank: Any) -> None:
    kind = own_class(module)
    if kind is not type(blank) and (kind, type(blank)) != (Int8Linear, nn.Linear):
        raise Unsupported(f"{where} is a {kind.__name__}, and not a {type(blank).__name__}")
    if not _compat.has_its_own_forward(kind):
        raise Unsupported(f"{where} has a forward that the decoder does not know")
    if module.training and kind.__module__.startswith("transformers.models"):  # dropout and jitter
        raise Unsupported(f"{where} is in training mode; call model.eval()")
    for name, value in vars(blank).items():
        is_setting = isinstance(value, _PLAIN) and not name.startswith("_") and name not in _IDLE
        if is_setting and getattr(module, name, None) != value:
            raise Unsupported(f"{where} has another {name} than its config gives")


def _gather(live: Live, name: str, wrapper: Any, blank: Any, config: Any) -> None:
    """Add a module and all that it holds, each checked against its twin in a blank model."""
    module = adapters.gather(live, name, wrapper)
    _check(name or "the model", module, blank)
    if name and _compat.has_users_hooks(module):
        raise Unsupported(f"{name} has a hook, or a forward of its own")
    if getattr(module, "float_config", getattr(module, "config", config)) is not config:
        raise Unsupported(f"{name} has a config of its own")
    children, expected = _compat.children(module), _compat.children(blank)
    if experts.is_installed(module):
        held, recipe = children.pop("int8"), module.recipe
        if (held.activation, held.limit) != (recipe.activation, recipe.limit):
            raise Unsupported(f"{name} has been given another activation")
        live.add_experts(name, held)
    elif experts.holds_experts(module):
        raise Unsupported("some experts are not quantised")
    if odd := children.keys() ^ expected.keys():
        raise Unsupported(f"{name or 'the model'} has or lacks the child {min(odd)}")
    live.add(name, module)
    for key, child in children.items():
        _gather(live, f"{name}.{key}".removeprefix("."), child, expected[key], config)


@torch.no_grad()
def describe(model: Any, live: Live) -> Description:
    """Raises Unsupported unless every module and setting is one that we know."""
    config = model.config
    settings = vars(config) | {"model_type": config.model_type}
    if per_layer := config.to_dict().get("per_layer_config"):
        settings["per_layer_config"] = per_layer
    families.family_of(settings)
    if (implementation := _compat.attention_implementation(config)) not in ("eager", "sdpa"):
        raise Unsupported(f"attention is implemented by {implementation}")
    for name, function in _compat.functions_in_use(config):
        if not _compat.is_original(function):
            raise Unsupported(f"{name} has been replaced")
    with torch.device("meta"):
        blank = _compat.causal_class(config)(copy.deepcopy(config))
    _gather(live, "", model, blank, config)
    return families.describe(settings, live, live.dtype(EMBEDDING))
