"""transformers' `DynamicCache` as a window onto the decoder's cache.

Its layers are given views of our memory, so all that it can do keeps working. While they still hold
those very views, we append in place. After anything else (a crop, a reordering, a copy, a call of
transformers' own modules) we copy what they hold, so no view that was handed out ever changes.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

from ....decoder import Cache, Decoder
from ....decoder.blocks.indexer import Pending, Pooled
from ....decoder.states.keys import KeysAndValues
from ....runtime.fingerprints import fingerprinter
from ...native import Unsupported
from . import recurrences

# The states that each of its kinds of layer may stand for.
_STATES: dict[str, Any] = {
    "DynamicLayer": [(KeysAndValues,)],
    "DynamicSlidingWindowLayer": [(KeysAndValues,)],
    "DynamicCompressedLayer": [(Pending, Pooled, KeysAndValues)],
    "LinearAttentionLayer": recurrences.OF_LINEAR_LAYERS,
    "DummyLayer": [()],
}


class _Layer(NamedTuple):
    theirs: Any
    keys: KeysAndValues | None
    others: list[Any]


class _Link(NamedTuple):
    cache: Cache
    views: tuple[Tensor, ...]  # each layer's keys and values
    fingerprint: Any  # of those, as we left them


_links: WeakKeyDictionary[Any, _Link] = WeakKeyDictionary()


def _held(layer: Any) -> int:
    return layer.keys.shape[-2] if layer.is_initialized and layer.keys.numel() else 0


def _forgets(layer: Any) -> bool:
    return layer.is_sliding and not getattr(layer, "record_past", False)


def _paired(theirs: Any, cache: Any) -> list[_Layer]:
    """Each of their layers that holds something, with our states for it."""
    layers, kinds, at = [], tuple(map(type, cache.states)), 0
    for layer in theirs.layers:
        is_known = type(layer).__module__ == DynamicLayer.__module__
        ways = _STATES.get(type(layer).__name__, ()) if is_known else ()
        if (way := next((w for w in ways if kinds[at : at + len(w)] == w), None)) is None:
            raise Unsupported(f"the cache has a {type(layer).__name__} where the model has none")
        own, at = cache.states[at : at + len(way)], at + len(way)
        if own:
            keys = own.pop() if way[-1] is KeysAndValues else None
            layers.append(_Layer(layer, keys, own))
    if at < len(kinds):
        raise Unsupported("the cache has too few layers")
    return layers


def _shown(ours: KeysAndValues, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """They keep a latent as the keys, and its rotary part as the values."""
    cut = ours.heads.values_from
    return (keys[..., cut:], keys[..., :cut]) if cut else (keys, values)


def _check_keys(layer: Any, ours: KeysAndValues) -> None:
    if layer.is_sliding and not layer.sliding_window == ours.window != 1:
        raise Unsupported("the cache has another window than the model")
    needed = min(layer.get_seq_length(), (ours.window or torch.inf) - 1)
    if not needed <= (held := _held(layer)) <= layer.get_seq_length():
        raise Unsupported("the cache lacks some tokens")
    likes = _shown(ours, ours.keys, ours.values)
    for tensor, like in zip((layer.keys, layer.values), likes, strict=True) if held else ():
        if tensor.shape != (*like.shape[:2], held, like.shape[3]) or not tensor.is_cpu:
            raise Unsupported("the cache has another shape, or lies on another device")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Unsupported("the cache needs a gradient")


def check(theirs: Any, cache: Any) -> int:
    """Raise Unsupported unless `cache` can hold what `theirs` does. Returns its length."""
    if type(theirs) is not DynamicCache or theirs.offloading:
        raise Unsupported(f"the cache is a {type(theirs).__name__}, or is offloaded")
    if not theirs.layers and not cache.is_overwritten:
        theirs.layers = [DynamicLayer() for _ in cache.states]
    layers = _paired(theirs, cache)
    for layer, keys, others in layers:
        if others and getattr(layer, "record_past", True):
            raise Unsupported("the cache records a recurrence's past")
        if keys:
            _check_keys(layer, keys)
        elif not hasattr(layer, "cumulative_length_linear"):
            raise Unsupported("this transformers keeps a recurrence in another form")
    if len(lengths := {int(layer.theirs.get_seq_length()) for layer in layers}) > 1:
        raise Unsupported("the cache's layers differ in length")
    return max(lengths, default=0)


def _show(layer: Any, ours: KeysAndValues, start: int, stop: int) -> tuple[Tensor, Tensor]:
    keys, values = _shown(ours, *ours.span(start, stop))
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    if layer.is_sliding:
        layer.cumulative_length = stop
    return keys, values


def _still_linked(theirs: Any, decoder: Decoder, batch: int) -> Cache | None:
    if (link := _links.pop(theirs, None)) is None or not decoder.fits(link.cache, batch):
        return None
    layers = _paired(theirs, link.cache)
    if any(others and layer.record_past for layer, _, others in layers):
        return None
    held = [id(view) for own, keys, _ in layers if keys for view in (own.keys, own.values)]
    is_same = held == [*map(id, link.views)] and fingerprinter()((), link.views) == link.fingerprint
    return link.cache if is_same and link.fingerprint and held else None


def _take_keys(layer: Any, ours: KeysAndValues, length: int, more: int, is_new: bool) -> None:
    ours.window = layer.sliding_window if _forgets(layer) else None
    if is_new and length:
        parts = layer.keys, layer.values
        if ours.heads.values_from:
            parts = torch.cat(parts[::-1], -1), layer.keys[..., :0]
        ours.hold(parts, length, more)
    # One layer at a time, so that its old memory is freed before the next one grows.
    if (ours.grow(length, more) or is_new) and length:
        _show(layer, ours, max(length - _held(layer), ours.first), length)


def borrow(theirs: Any, decoder: Decoder, batch: int, tokens: int) -> Cache:
    """A cache of ours with the same content, and room for `tokens`. Raises Unsupported."""
    cache: Any = _still_linked(theirs, decoder, batch) if type(theirs) is DynamicCache else None
    if is_new := cache is None:
        cache = decoder.new_cache(batch)
        cache.length = check(theirs, cache)
    for layer, keys, others in _paired(theirs, cache):
        if keys:
            _take_keys(layer, keys, cache.length, tokens, is_new)
        if cache.length and not keys:
            recurrences.take_linear(layer, others)
        elif cache.length and others and is_new:
            recurrences.take_indexer(layer, others[0], others[1], cache.length)
    return cache


def give_back(theirs: Any, decoder: Decoder, cache: Any, past: int) -> None:
    """Show `theirs` the tokens after the first `past`."""
    views: tuple[Tensor, ...] = ()
    stop, dtype = cache.length, decoder.description.dtype
    for layer, keys, others in _paired(theirs, cache):
        if not keys:
            recurrences.show_linear(layer, others, stop, dtype)
            continue
        if others:
            recurrences.show_indexer(layer, others[0], others[1], stop, dtype)
        start = 0
        if layer.is_sliding:
            start = (
                max(stop + 1 - layer.sliding_window, 0) if _forgets(layer) else past - _held(layer)
            )
        views += _show(layer, keys, start, stop)
    _links[theirs] = _Link(cache, views, fingerprinter()((), views))
