"""Greedy search and sampling, with nothing between one token and the next but the decoder.

Each token pushes all else out of the CPU's caches, so transformers' own loop, and showing it our
cache, take a fifth of a small model's time. This loop gives the same tokens. It stands aside for
any code that could tell the difference.
"""

from collections.abc import Generator
from contextlib import closing
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.generation import GenerateDecoderOnlyOutput, PrefixConstrainedLogitsProcessor

from ....decoder import Decoder, is_enabled
from ...native import STATE, Unsupported
from . import _compat, caches
from .forward import check_call

STRETCH = 64  # tokens that the cache is borrowed for. While it is, growing would not free memory.
_RECORDS = ("output_attentions", "output_hidden_states", "output_scores", "output_logits")


class _Call(NamedTuple):
    """The arguments of transformers' loop, which names them so."""

    logits_processor: Any
    stopping_criteria: Any
    generation_config: Any
    synced_gpus: bool = False
    streamer: Any = None


def _checked(model: Any, ids: Tensor, call: _Call, inputs: dict[str, Any]) -> Decoder:
    """Raises Unsupported, and has then changed nothing."""
    config = call.generation_config
    if not (is_enabled() and STATE in vars(model)) or torch.is_grad_enabled() or call.synced_gpus:
        raise Unsupported("the decoder is not in use")
    if not _compat.generates_as_usual(model):
        raise Unsupported("the model has hooks, or its own way to generate")
    if any(getattr(config, name) for name in _RECORDS) or not inputs.get("use_cache"):
        raise Unsupported("there is more to record than tokens, or no cache")
    for callback in (*call.logits_processor, *call.stopping_criteria, call.streamer):
        is_known = callback is None or _compat.is_original(callback)
        if not is_known or isinstance(callback, PrefixConstrainedLogitsProcessor):
            raise Unsupported("the caller's code runs at each token")
    check_call(model, inputs | {"input_ids": ids})
    if (mask := inputs.get("attention_mask")) is not None and mask.is_floating_point():
        raise Unsupported("the mask is of floats")
    decoder = vars(model)[STATE].decoder(model)
    long = decoder.description.long_frequencies, decoder.description.long_after
    if long[0] is not None and ids.shape[1] <= long[1] < config.max_length:
        raise Unsupported("the model may have to read the sequence again, with other frequencies")
    caches.check(inputs.get(_compat.cache_name(model.__class__)), decoder.new_cache(len(ids)))
    return decoder


def _logits(
    decoder: Decoder, theirs: Any, inputs: dict[str, Any], ids: Tensor
) -> Generator[Tensor]:
    """Of one token after another, which the caller puts into `ids` [B, 1]."""
    positions, mask = inputs.get("position_ids"), inputs.get("attention_mask")
    positions = None if positions is None else positions[:, -1:].clone()
    mask = None if mask is None or mask.all() else mask.bool()
    while True:
        cache = caches.borrow(theirs, decoder, len(ids), STRETCH)
        past = cache.length
        try:
            for _ in range(STRETCH):
                if positions is not None:
                    positions += 1
                if mask is not None:
                    mask = torch.nn.functional.pad(mask, (0, 1), value=True)
                yield decoder(ids, cache, positions=positions, mask=mask)
        finally:
            caches.give_back(theirs, decoder, cache, past)


def _choose(scores: Tensor, is_sampled: bool) -> Tensor:
    if is_sampled:
        return torch.multinomial(scores.softmax(-1), 1)
    return torch.from_numpy(scores.numpy().argmax(-1, keepdims=True))  # ten times torch's speed


def _generate(
    model: Any, decoder: Decoder, ids: Tensor, call: _Call, inputs: dict[str, Any]
) -> Any:
    config, name = call.generation_config, _compat.cache_name(model.__class__)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in call.stopping_criteria)
    logits = _compat.prefill(model, ids, config, inputs).logits
    last, is_done = ids.new_empty(len(ids), 1), ids.new_zeros(len(ids), dtype=torch.bool)
    ended = [False]
    with closing(_logits(decoder, inputs[name], inputs, last)) as following:
        while True:
            tokens = _choose(call.logits_processor(ids, logits[:, -1].float()), config.do_sample)
            if pads and any(ended):
                tokens[is_done] = _compat.pad_token(config)
            ids = torch.cat([ids, tokens], 1)
            last.copy_(tokens)
            for criterion in call.stopping_criteria:
                is_done |= criterion(ids, None)
            if call.streamer is not None:
                call.streamer.put(tokens[:, 0])
            if all(ended := is_done.tolist()):
                break
            logits = next(following)
    if call.streamer is not None:
        call.streamer.end()
    if config.return_dict_in_generate:
        return GenerateDecoderOnlyOutput(sequences=ids, **{name: inputs[name]})
    return ids


def with_short_loop(base: Any) -> type:
    """`generate` calls `_sample` for greedy search and sampling."""

    @wraps(own := getattr(base, "_sample", _generate))
    def sample(model: Any, *args: Any, **given: Any) -> Any:
        if len(args) == 1 and not is_compiling():
            inputs = {name: value for name, value in given.items() if name not in _Call._fields}
            call = _Call(**{name: given[name] for name in given.keys() - inputs.keys()})
            try:
                decoder = _checked(model, args[0], call, inputs)
            except Unsupported:
                pass
            else:
                return _generate(model, decoder, args[0], call, inputs)
        return base._sample(model, *args, **given)

    methods = {"_sample": sample} if _compat.knows_loop(own, _Call._fields) else {}
    return type(base)("WithShortLoop", (base,), methods)
