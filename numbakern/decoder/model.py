"""`Decoder`: a checked description, and the plans that have been made from it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..runtime.fingerprints import fingerprinter
from ..runtime.scratch import borrow, give_back
from ..runtime.tensors import check, contiguous
from ..runtime.threads import threads
from ..runtime.views import bytes_in, flat
from .blocks.attention import MAX_DECODED_TOKENS
from .cache import Cache
from .checks import check_description
from .description import Description, Turns, tensors_in
from .plans import Shape
from .step import Planned, decode, plan_step

CHUNK_ROWS = 512  # of a prompt at a time: enough to fill the experts' tiles, in modest memory
SPLIT_TOKENS, MAX_SPLITS = 1024, 16  # by length alone, so that no bit depends on the thread count
MAX_PLANS = 32
_INTEGERS = (torch.int64, torch.int32)


def _splits(length: int) -> int:
    return min(1 << ((length - 1) // SPLIT_TOKENS).bit_length(), MAX_SPLITS)


def _sizes(model: Description) -> tuple[tuple[Any, int], int]:
    """What the caches and the logits must hold."""
    heads = tuple((len(a.key.weight) // model.head_dim, a.window) for a in model.attentions)
    return (heads, model.head_dim), len(model.head.weight)


class Decoder:
    """Runs a `Description`: prompts, single tokens and padded batches. It gives no gradients.

    Weights are read where they lie, so a change to their values takes effect. Threads may share a
    decoder, but not a cache. A description that does not fit raises TypeError or ValueError.
    """

    def __init__(self, description: Description) -> None:
        check_description(description)
        self.description, self._tensors = description, tuple(tensors_in(description))
        self._form, self._vocabulary = _sizes(description)
        self._plans: dict[Any, Planned] = {}

    def __reduce__(self) -> Any:
        return Decoder, (self.description,)  # plans hold addresses

    def new_cache(self, batch: int = 1, dtype: torch.dtype | None = None) -> Cache:
        """An empty one, by default in the description's dtype."""
        return Cache(batch, *self._form, dtype or self.description.dtype)

    def has_trainable_weights(self) -> bool:
        return any(tensor.requires_grad for tensor in self._tensors)

    def fits(self, cache: Cache, batch: int) -> bool:
        return isinstance(cache, Cache) and cache.form == self._form and cache.batch == batch

    def __call__(
        self,
        ids: Tensor,
        cache: Cache | None = None,
        *,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
        keep: int | None = 1,
    ) -> Tensor:
        """Add `ids` [B, T] to `cache`, and return the last `keep` tokens' logits, [B, keep, V].

        Args:
            positions: [B, T] or [1, T]. By default they count on from the cache's length.
            mask: [B, length + T], for the cache's tokens too. Nothing sees a token that has 0.
            keep: None for all T.

        An id outside the vocabulary raises IndexError. After any error the cache is as it was.
        """
        check("ids", ids, _INTEGERS)
        if ids.dim() != 2 or not ids.numel():
            raise ValueError(
                f"ids has shape {list(ids.shape)}, but must be [batch, tokens], not empty"
            )
        (batch, tokens), cache = ids.shape, cache or self.new_cache(len(ids))
        if not self.fits(cache, batch):
            raise ValueError(f"cache is not for this decoder and a batch of {batch}; use new_cache")
        if keep is not None and not (isinstance(keep, int) and keep > 0):
            raise ValueError(f"keep is {keep!r}; use a positive integer, or None for all tokens")
        past, first_kept = cache.length, max(tokens - (keep or tokens), 0)
        positions, mask = _positions(positions, ids, past), _mask(mask, batch, past + tokens)
        if isinstance(turns := self.description.frequencies, Turns):
            _check_within(positions, len(turns.table))

        words: list[int] = []
        for layer in cache.layers:
            layer.reserve(past, tokens)
            words += layer.shelf
        shelves = np.array(words, np.int64)
        step, pieces = max(CHUNK_ROWS // batch, 1), []
        for start in range(0, tokens, step):
            size = min(step, tokens - start)
            splits = _splits(past + start + size) if size <= MAX_DECODED_TOKENS else 1
            shape = Shape(
                batch, size, max(min(start + size - first_kept, size), 0), splits, cache.dtype
            )
            inputs = [t if size == tokens else t[:, start : start + size] for t in (ids, positions)]
            pieces.append(self._run(shape, inputs, mask, shelves, past + start))
        cache.length += tokens
        return pieces[-1] if pieces[-1].shape[1] == tokens - first_kept else torch.cat(pieces, 1)

    def _run(
        self,
        shape: Shape,
        inputs: list[Tensor],
        mask: Tensor | None,
        shelves: np.ndarray,
        past: int,
    ) -> Tensor:
        model, key = self.description, (shape, threads(), fingerprinter()((), self._tensors))
        if (planned := self._plans.get(key)) is None or not key[-1]:
            check_description(model)
            if _sizes(model) != (self._form, self._vocabulary):
                raise ValueError(
                    "the vocabulary or the key heads have been resized; make a new Decoder"
                )
            if len(self._plans) >= MAX_PLANS:
                self._plans.clear()
            planned = self._plans[key] = plan_step(model, shape)
        ids, positions = (contiguous(t.long()) for t in inputs)
        logits = ids.new_empty(shape.batch, shape.kept, self._vocabulary, dtype=model.dtype)
        masking = bytes_in(mask), 0 if mask is None else mask.shape[1]
        views, scratch = (flat(ids), flat(positions), *masking), borrow(planned.scratch_bytes)
        bad = decode(*views, shelves, past, planned.plan, scratch, bytes_in(logits))
        give_back(scratch)
        if bad:
            raise IndexError(
                f"ids holds {int(ids.flatten()[bad - 1])}, but the vocabulary has "
                f"{len(model.embedding)} tokens"
            )
        return logits


def _positions(positions: Tensor | None, ids: Tensor, past: int) -> Tensor:
    if positions is None:
        return torch.arange(past, past + ids.shape[1], device="cpu").expand(ids.shape)
    check("positions", positions, _INTEGERS)
    if positions.shape not in (ids.shape, (1, ids.shape[1])):
        raise ValueError(f"positions has shape {list(positions.shape)}, but ids {list(ids.shape)}")
    return positions.expand(ids.shape)


def _check_within(positions: Tensor, count: int) -> None:
    for extreme in map(int, positions.aminmax()):
        if not 0 <= extreme < count:
            raise ValueError(f"positions holds {extreme}, but the rotary table has {count} rows")


def _mask(mask: Tensor | None, batch: int, length: int) -> Tensor | None:
    """As bytes, or None if it hides nothing."""
    if mask is None:
        return None
    check("mask", mask, (torch.bool, torch.uint8, *_INTEGERS))
    if mask.shape != (batch, length):
        raise ValueError(f"mask has shape {list(mask.shape)}, but must have {[batch, length]}")
    return None if mask.all() else contiguous(mask != 0)
