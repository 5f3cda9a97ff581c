"""A model's `forward`: the native decoder where it is faithful, and otherwise the model's own."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast

from ....decoder import Decoder, Description, is_enabled
from ....models.families import FAMILIES
from ....models.settings import SWITCHES
from ....runtime.tensors import is_plain
from ... import native
from ...native import Path, State, Unsupported, Watch, check_unobserved
from ...native.live import Live
from . import _compat, caches
from .describe import describe

_HONOURED = {"input_ids", "attention_mask", "position_ids", "use_cache", "logits_to_keep"}
_HONOURED |= {"return_dict", "cache", "past_key_values"}


def _find_path(model: Any) -> Path:
    live, config = Live(), model.config
    entries = _compat.code_entries(config) if config.model_type in FAMILIES else []
    try:
        decoder = Decoder(describe(model, live))
    except (Unsupported, AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        return Path(Watch(model, entries), None, str(error))  # its own forward says what is wrong
    return Path(Watch(model, entries, decoder, live.sources), decoder)


def check_call(model: Any, given: dict[str, Any]) -> None:
    for name in given.keys() - _HONOURED:
        if given[name] is not None and not (name in SWITCHES and given[name] is False):
            raise Unsupported(f"{name} was passed")
    ids, mask, positions = (given.get(n) for n in ("input_ids", "attention_mask", "position_ids"))
    for tensor in (ids, *(t for t in (mask, positions) if t is not None)):
        if not (isinstance(tensor, Tensor) and is_plain(tensor) and tensor.dim() == 2):
            raise Unsupported("an input is not a plain CPU tensor of two dimensions")
    check_unobserved(given["input_ids"])
    if (
        model.training
        or torch.is_autocast_enabled("cpu")
        or type(given.get("logits_to_keep", 0)) is not int
    ):
        raise Unsupported("training, autocast, or logits at chosen places")
    if (
        mask is None
        and positions is not None
        and positions.shape[1] > 1
        and (positions.diff() != 1).any()
    ):
        raise Unsupported("the positions mark packed sequences")


def _natively(model: Any, state: State, given: dict[str, Any]) -> Any:
    check_call(model, given)
    if torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters()):
        raise Unsupported("a gradient is needed")
    theirs = given.get("cache") if given.get("cache") is not None else given.get("past_key_values")
    config, decoder, ids = model.config, state.decoder(model), given["input_ids"]
    if torch.is_grad_enabled() and decoder.has_trainable_weights():  # that are no parameters
        raise Unsupported("a gradient is needed")
    use_cache = config.use_cache if given.get("use_cache") is None else given["use_cache"]
    if theirs is not None and not use_cache:  # the families differ in what they then return
        raise Unsupported("a cache was passed, but is not to be used")
    if theirs is None and use_cache:
        theirs = DynamicCache(config=config)
    try:
        if theirs is None:
            cache = decoder.new_cache(len(ids))
        else:
            cache = caches.borrow(theirs, decoder, len(ids), ids.shape[1])
        past, keep = cache.length, given.get("logits_to_keep") or None
        places, mask = given.get("position_ids"), given.get("attention_mask")
        logits = decoder(ids, cache, positions=places, mask=mask, keep=keep)
    except (TypeError, ValueError) as error:  # such as a float mask, which transformers takes
        raise Unsupported(str(error)) from error
    if theirs is not None:
        caches.give_back(theirs, decoder, cache, past)
    is_moe = hasattr(config, "output_router_logits")
    kind = MoeCausalLMOutputWithPast if is_moe else CausalLMOutputWithPast
    output = kind(logits=logits, **{_compat.cache_name(model.__class__): theirs})
    return_dict = config.return_dict if given.get("return_dict") is None else given["return_dict"]
    return output if return_dict else output.to_tuple()


def _forward(model: Any, state: State, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("input_ids", "attention_mask"), args, strict=False))
    if len(args) > 2 or given.keys() & kwargs.keys():
        raise Unsupported("later arguments were passed by position")
    return _natively(model, state, given | kwargs)


def description_of(model: Any) -> Description | None:
    """What the decoder runs for this model, if it does."""
    decoder = _find_path(model).decoder if is_enabled() and native.is_installed(model) else None
    return decoder.description if decoder else None


def which_path(model: Any) -> str:
    """Says whether `generate` runs on the native decoder, and if not, why."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    other = "the model was not loaded or quantised by numbakern"
    return native.which_path(model, _find_path, "transformers' modules", other)
