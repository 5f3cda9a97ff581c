"""A Mixtral's `forward`: the native decoder where it is faithful, and otherwise the model's own."""

import inspect
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ...decoder import Decoder
from ...decoder.states.keys import KeysAndValues
from ...runtime.tensors import check, is_plain
from .. import native
from ..native import Path, State, Unsupported, Watch
from ..native.live import Live
from ..native.watch import Entry
from . import code
from .describe import describe, own_classes
from .trial import try_out

_ARGUMENTS = ("idx", "input_pos")


class _Fixed(KeysAndValues):
    """A layer's static cache, which is the model's own."""

    def __init__(self, own: Any, like: KeysAndValues, room: int) -> None:
        (batch, heads, _, width), dtype = like.keys.shape, like.keys.dtype
        for tensor in (own.k_cache, own.v_cache):
            check("the cache", tensor, (dtype,))
            is_dense = tensor.is_contiguous() and not tensor.is_neg()
            if tensor.shape != (batch, heads, room, width) or not is_dense:
                raise ValueError("the cache has another shape or layout")
        super().__init__(own.k_cache, own.v_cache, like.heads, None)

    def hold(self, *_: Any) -> None:
        raise ValueError("the cache is full, or cannot hold these values")

    widen = hold


def _first_position(positions: Tensor, mask: Tensor) -> int:
    """Raises Unsupported unless each token follows the last, and sees just those up to itself."""
    start = int(positions[0])
    if start < 0 or positions.tolist() != list(range(start, start + len(positions))):
        raise Unsupported("the positions are not consecutive")
    rows = mask[start : start + len(positions)]
    causal = torch.arange(mask.shape[-1]) <= positions[:, None]
    if rows.dtype is not torch.bool or not rows.is_cpu or not torch.equal(rows, causal):
        raise Unsupported("the mask is not causal")
    return start


def _run(model: Any, decoder: Decoder, ids: Any, positions: Any) -> Tensor:
    cache, room = decoder.new_cache(len(ids)), model.causal_mask.shape[-1]
    cache.length = _first_position(positions, model.causal_mask)
    pairs: Any = zip(model.layers, cache.states, strict=True)
    cache.states = [_Fixed(layer.attention.kv_cache, like, room) for layer, like in pairs]
    return decoder(ids, cache, keep=None)


def _find_path(model: Any) -> Path:
    live = Live()
    entries: list[Entry] = []
    try:
        entries, numbers = code.reached(own_classes(model))
        if unknown := [number for number in numbers if number not in code.AXES]:
            raise Unsupported(f"the model's code has the number {unknown[0]}, unlike gpt-fast's")
        decoder = Decoder(describe(model, live))
        try_out(model, lambda twin: partial(_run, twin, Decoder(describe(twin, Live()))))
    except Exception as error:  # the code is the user's, and its own call will say what is wrong
        return Path(Watch(model, entries), None, str(error) or repr(error))
    return Path(Watch(model, entries, decoder, live.sources), decoder)


def _check_inputs(model: Any, ids: Any, positions: Any) -> None:
    for tensor in (ids, positions):
        is_tensor = isinstance(tensor, Tensor) and is_plain(tensor)
        if not (is_tensor and tensor.dtype in (torch.int32, torch.int64)):
            raise Unsupported("an input is not a plain CPU tensor of integers")
    native.check_unobserved(ids)
    if ids.dim() != 2 or not ids.numel() or positions.shape != ids.shape[1:]:
        raise Unsupported("the inputs are not [batch, tokens] and [tokens]")
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported("autocast is on")
    tensors = chain(model.parameters(), model.buffers(), [model.freqs_cis])
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise Unsupported("a gradient is needed")


def _forward(model: Any, state: State, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) != 2:
        raise Unsupported("it takes two arguments")
    given = kwargs | dict(zip(_ARGUMENTS, args, strict=False))
    ids, positions = map(given.get, _ARGUMENTS)
    _check_inputs(model, ids, positions)
    decoder = state.decoder(model)
    try:
        return _run(model, decoder, ids, positions)
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise Unsupported(str(error)) from error  # the model's own code will say what is wrong


def install(model: Any) -> None:
    """Let a model that looks like gpt-fast's `Transformer` try the native decoder."""
    if (
        all(hasattr(model, name) for name in ("tok_embeddings", "layers", "freqs_cis"))
        and hasattr(getattr(model, "config", None), "__dict__")
        and "forward" not in vars(model)
        and tuple(inspect.signature(model.forward).parameters) == _ARGUMENTS
    ):
        native.replace_forward(model, _forward, _find_path)


def which_path(model: Any) -> str:
    """Says whether a converted model runs on the native decoder, and if not, why."""
    modules, other = "the model's own modules", "it is not a converted Transformer of gpt-fast's"
    if not native.is_installed(model):
        return f"{modules}, since {other}"
    return native.which_path(model, _find_path, modules, other)
