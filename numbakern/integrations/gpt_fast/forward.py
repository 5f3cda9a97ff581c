"""A Mixtral's `forward`: the native decoder where it is faithful, and otherwise the model's own."""

import inspect
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...decoder import Decoder, is_enabled
from ...decoder.cache import FixedLayer
from ...decoder.description import tensors_in
from ...runtime.fingerprints import fingerprinter
from ...runtime.tensors import is_plain
from ..native import State, Unsupported, Watch, check_unobserved, is_installed, replace_forward
from .code import Code
from .describe import describe, own_classes
from .probe import probe

_ARGUMENTS = ("idx", "input_pos")


def _plain_tensors(model: Any) -> Iterator[Tensor]:
    for tensor in chain(model.parameters(), model.buffers()):
        yield from tensors_in(tensor)


class _Watch(Watch):
    """Also the user's code, and where tensors lie, since the description holds views of them."""

    def __init__(self, model: Any) -> None:
        self.code, self.tensors = Code(own_classes(model)), tuple(_plain_tensors(model))
        super().__init__(model)

    def _look(self) -> tuple[Any, ...]:
        return super()._look(), self.code.is_unchanged(), fingerprinter()((), self.tensors)


class _Path(NamedTuple):
    """How a model runs, for as long as `watch` sees no change."""

    watch: Watch
    decoder: Decoder | None = None
    reason: str = ""


def _find_path(model: Any) -> _Path:
    watch = Watch(model)
    try:
        watch = _Watch(model)
        watch.code.check()
        decoder = Decoder(describe(model))
        probe(model, decoder.description)
    except Exception as error:  # the code is the user's, and its own call will say what is wrong
        return _Path(watch, reason=str(error) or repr(error))
    return _Path(watch, decoder)


def _check_inputs(ids: Any, positions: Any) -> None:
    for tensor in (ids, positions):
        is_tensor = isinstance(tensor, Tensor) and is_plain(tensor)
        if not (is_tensor and tensor.dtype in (torch.int32, torch.int64)):
            raise Unsupported("an input is not a plain CPU tensor of integers")
    check_unobserved(ids)
    if ids.dim() != 2 or not ids.numel() or positions.shape != ids.shape[1:]:
        raise Unsupported("the inputs are not [batch, tokens] and [tokens]")
    if torch.is_autocast_enabled("cpu"):
        raise Unsupported("autocast is on")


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


def _has_trainable_tensors(model: Any) -> bool:
    tensors = chain(_plain_tensors(model), [model.freqs_cis])
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _natively(model: Any, state: State[_Path], ids: Tensor, positions: Tensor) -> Tensor:
    _check_inputs(ids, positions)
    if torch.is_grad_enabled() and _has_trainable_tensors(model):
        raise Unsupported("a gradient is needed")
    _, decoder, reason = state.path(model)
    if decoder is None:
        raise Unsupported(reason)
    if ids.min() < 0 or ids.max() >= len(decoder.description.embedding):
        raise Unsupported("an id is outside the vocabulary")  # before the cache is written to
    try:
        cache, room = decoder.new_cache(len(ids)), model.causal_mask.shape[-1]
        cache.length, (heads, width) = _first_position(positions, model.causal_mask), cache.form
        theirs = (layer.attention.kv_cache for layer in model.layers)
        cache.layers = [
            FixedLayer(own.k_cache, own.v_cache, (len(ids), count, room, width), cache.dtype)  # type: ignore[misc]
            for own, (count, _) in zip(theirs, heads, strict=True)
        ]
        return decoder(ids, cache, keep=None)
    except (AttributeError, TypeError, ValueError) as error:  # such as a cache for another batch
        raise Unsupported(str(error)) from error


def _forward(model: Any, state: State[_Path], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) != 2:
        raise Unsupported("it takes two arguments")
    return _natively(model, state, *args, *map(kwargs.get, _ARGUMENTS[len(args) :]))


def install(model: Any) -> None:
    """Let a model that looks like gpt-fast's `Transformer` try the native decoder."""
    if (
        all(hasattr(model, name) for name in ("tok_embeddings", "layers", "freqs_cis"))
        and hasattr(getattr(model, "config", None), "__dict__")
        and "forward" not in vars(model)
        and tuple(inspect.signature(model.forward).parameters) == _ARGUMENTS
    ):
        replace_forward(model, _forward, _find_path)


def which_path(model: Any) -> str:
    """Says whether a converted model runs on the native decoder, and if not, why."""
    if not is_installed(model):
        reason = "it is not a converted Transformer of gpt-fast's"
    else:
        reason = _find_path(model).reason if is_enabled() else "the native decoder is turned off"
    return f"the model's own modules, since {reason}" if reason else "the native decoder"
