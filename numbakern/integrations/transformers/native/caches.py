"""transformers' `DynamicCache` as a window onto the decoder's cache.

Its layers are given views of our memory, so all that it can do keeps working. While they still hold
those very views, we append in place. After anything else (a crop, a reordering, a copy, a call of
transformers' own modules) we copy what they hold, so no view that was handed out ever changes.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from ....decoder import Cache, Decoder
from ....decoder.blocks.attention import KeysAndValues
from ....runtime.fingerprints import fingerprinter
from ...native import Unsupported


class _Link(NamedTuple):
    cache: Cache
    views: tuple[Tensor, ...]  # each layer's keys and values
    fingerprint: Any  # of those, as we left them


_links: WeakKeyDictionary[Any, _Link] = WeakKeyDictionary()


def _held(layer: Any) -> int:
    return layer.keys.shape[-2] if layer.is_initialized and layer.keys.numel() else 0


def _forgets(layer: Any) -> bool:
    return layer.is_sliding and not getattr(layer, "record_past", False)


def check(theirs: Any, cache: Any) -> None:
    """Raise Unsupported unless `cache` can hold what `theirs` does."""
    if type(theirs) is not DynamicCache or theirs.offloading:
        raise Unsupported(f"the cache is a {type(theirs).__name__}, or is offloaded")
    if not theirs.layers:
        theirs.layers = [DynamicLayer() for _ in cache.states]
    if (
        len(theirs.layers) != len(cache.states)
        or len({own.get_seq_length() for own in theirs.layers}) > 1
    ):
        raise Unsupported("the cache's layers differ in number or in length")
    for layer, ours in zip(theirs.layers, cache.states, strict=True):
        is_window = (
            type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == ours.window != 1
        )
        if type(layer) is not DynamicLayer and not is_window:
            raise Unsupported(f"the cache has a {type(layer).__name__}")
        batch, heads, _, width = ours.keys.shape
        needed = min(layer.get_seq_length(), (ours.window or torch.inf) - 1)
        if _held(layer) < needed or _held(layer) > layer.get_seq_length():
            raise Unsupported("the cache lacks some tokens")
        for tensor in (layer.keys, layer.values) if _held(layer) else ():
            if tensor.shape != (batch, heads, _held(layer), width) or not tensor.is_cpu:
                raise Unsupported("the cache has another shape, or lies on another device")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise Unsupported("the cache needs a gradient")


def _show(layer: Any, ours: KeysAndValues, start: int, stop: int) -> tuple[Tensor, Tensor]:
    keys, values = ours.span(start, stop)
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    if layer.is_sliding:
        layer.cumulative_length = stop
    return keys, values


def _still_linked(theirs: Any, decoder: Decoder, batch: int) -> Cache | None:
    if (link := _links.pop(theirs, None)) is None or not decoder.fits(link.cache, batch):
        return None
    held = [id(view) for layer in theirs.layers for view in (layer.keys, layer.values)]
    is_same = held == [*map(id, link.views)] and fingerprinter()((), link.views) == link.fingerprint
    return link.cache if is_same and link.fingerprint else None


def borrow(theirs: Any, decoder: Decoder, batch: int, tokens: int) -> Cache:
    """A cache of ours with the same content, and room for `tokens`. Raises Unsupported."""
    cache: Any = _still_linked(theirs, decoder, batch) if type(theirs) is DynamicCache else None
    is_new = cache is None
    if cache is None:
        check(theirs, cache := decoder.new_cache(batch))
        cache.length = theirs.get_seq_length()
    for layer, ours in zip(theirs.layers, cache.states, strict=True):
        ours.window = layer.sliding_window if _forgets(layer) else None
        if is_new and cache.length:
            ours.hold((layer.keys, layer.values), cache.length, tokens)
        # One layer at a time, so that its old memory is freed before the next one grows.
        if (ours.grow(cache.length, tokens) or is_new) and cache.length:
            _show(layer, ours, max(cache.length - _held(layer), ours.first), cache.length)
    return cache


def give_back(theirs: Any, cache: Any, past: int) -> None:
    """Show `theirs` the tokens after the first `past`."""
    views: tuple[Tensor, ...] = ()
    stop = cache.length
    for layer, ours in zip(theirs.layers, cache.states, strict=True):
        start = 0
        if layer.is_sliding:
            start = (
                max(stop + 1 - layer.sliding_window, 0) if _forgets(layer) else past - _held(layer)
            )
        views += _show(layer, ours, start, stop)
    _links[theirs] = _Link(cache, views, fingerprinter()((), views))
