"""`Decoder`: a checked description, and the plans that have been made from it."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..codegen.ahead import needed
from ..runtime.fingerprints import fingerprinter
from ..runtime.scratch import borrow, give_back
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous
from ..runtime.threads import threads
from ..runtime.views import NO_BYTES, NO_INTEGERS, flat
from .cache import Cache
from .description import Description, tensors_in
from .planning import Inputs, Plan, Planner, Shape
from .step import Sequence, decode

CHUNK_ROWS = 512  # of a prompt at a time: enough to fill the experts' tiles, in modest memory
MAX_PLANS = 32
_INTEGERS = (torch.int64, torch.int32)


class Feed(NamedTuple):
    """Some tokens that follow those in a cache, for `Decoder.step`."""

    ids: Any  # a list, an array or a tensor: [T], or [B, T] for a cache of a batch
    cache: Cache
    keep: int = 1  # how many of the last of them get logits
    ahead: int = 0  # how many more are known to follow, as in a prompt that comes in chunks


class _Part(NamedTuple):
    """A feed that has been checked."""

    ids: np.ndarray  # int64 [B, T]
    cache: Cache
    keep: int
    positions: np.ndarray  # as the ids
    mask: np.ndarray | None  # bool [B, at least cache.length + T]


def _sizes(model: Description) -> tuple[Hashable, int, int, int | None]:
    """What the ids, the caches and the logits must fit."""
    form = tuple(state.form for state in model.states(1, torch.float32))
    return form, len(model.embedding), len(model.head.weight), model.rotary.positions


class Decoder:
    """Runs a `Description`: prompts, single tokens and batches. It gives no gradients.

    Weights are read where they lie, so a change to their values takes effect. Threads may share a
    decoder, but not a cache. A description that does not fit raises TypeError or ValueError.
    """

    def __init__(self, description: Description) -> None:
        description.check()
        self.description, self._tensors = description, tuple(tensors_in(description))
        self._sizes = _sizes(description)
        self._form, self._embedded, self.vocabulary, self._positions = self._sizes
        self._checked: Hashable = None  # the tensors' fingerprint, which all plans are for
        self._plans: dict[Hashable, Plan] = {}

    def __reduce__(self) -> Any:
        return Decoder, (self.description,)  # plans hold addresses

    def new_cache(self, batch: int = 1, dtype: torch.dtype | None = None) -> Cache:
        """An empty one, by default in the description's dtype."""
        dtype = dtype or self.description.cache_dtype or self.description.dtype
        if dtype not in FLOAT_DTYPES or not (isinstance(batch, int) and batch > 0):
            raise ValueError(f"a cache needs a positive batch, and a dtype among {FLOAT_DTYPES}")
        return Cache(batch, self.description.states(batch, dtype))

    def rehearse(self) -> None:
        """Ask for all the code that a prompt and its answer need, for `compile_ahead`."""
        needed(_run_no_calls)
        for rows in (2, 1):
            self.description.plan(Planner(Shape(rows, 1, 1, False), self.description.dtype))
        self.new_cache().reserve(1)
        needed(fingerprinter)

    def has_trainable_weights(self) -> bool:
        return any(tensor.requires_grad for tensor in self._tensors)

    def fits(self, cache: Cache, batch: int) -> bool:
        return isinstance(cache, Cache) and cache.form == self._form and cache.batch == batch

    def step(self, feeds: list[Feed]) -> Tensor:
        """Add each feed's tokens to its cache, all in one pass over the weights, with no padding.

        Returns the logits that the feeds keep, in order: [all kept tokens, vocabulary]. Memory
        grows with the tokens, so give a long prompt in steps of about 512. A sequence that comes to
        need the model's `long_frequencies` is read again with them.
        """
        if len({id(feed.cache) for feed in feeds}) != len(feeds) or not feeds:
            raise ValueError("feeds must have a cache each, and there must be at least one")
        parts = []
        for ids, cache, keep, _ in feeds:
            if (ids := np.atleast_2d(ids)).dtype.kind != "i" or ids.ndim != 2 or not ids.size:
                raise ValueError(f"ids are {ids.dtype} {list(ids.shape)}; give some integers")
            if not (isinstance(keep, int) and 0 <= keep <= ids.shape[1]):
                raise ValueError(f"keep is {keep!r}, but there are {ids.shape[1]} tokens")
            parts.append(self._part(ids.astype(np.int64), cache, keep, None, None))
        if self.description.long_frequencies is not None:
            for part, feed in zip(parts, feeds, strict=True):
                self._turn_for(part.cache, part.cache.length + part.ids.shape[1] + feed.ahead)
        return self._step(parts)

    def _turn_for(self, cache: Cache, length: int) -> None:
        """Read its tokens again, if a sequence so long has other frequencies than they had."""
        if (is_long := length > self.description.long_after) != cache.is_long:
            ids = cache.ids[:, : cache.length]
            cache.crop(0)
            cache.is_long = is_long
            for start in range(0, ids.shape[1], CHUNK_ROWS):
                self._step([self._part(ids[:, start : start + CHUNK_ROWS], cache, 0, None, None)])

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

        As in transformers, the largest position decides on `long_frequencies`, for these ids only.
        An id outside the vocabulary raises IndexError. Bad input leaves the cache as it was.
        """
        check("ids", ids, _INTEGERS)
        if ids.dim() != 2 or not ids.numel():
            raise ValueError(
                f"ids has shape {list(ids.shape)}, but must be [batch, tokens], not empty"
            )
        if keep is not None and not (isinstance(keep, int) and keep > 0):
            raise ValueError(f"keep is {keep!r}; use a positive integer, or None for all tokens")
        (batch, tokens), cache = ids.shape, cache or self.new_cache(len(ids))
        whole = self._part(_array(ids), cache, min(keep or tokens, tokens), positions, mask)
        if self.description.long_frequencies is not None:
            cache.is_long = int(whole.positions.max()) >= self.description.long_after
        size, pieces = max(CHUNK_ROWS // batch, 1), []
        if tokens > size:
            cache.reserve(tokens)
        for start in range(0, tokens, size):
            stop = min(start + size, tokens)
            kept = max(min(stop - (tokens - whole.keep), stop - start), 0)
            columns = (whole.ids[:, start:stop], whole.positions[:, start:stop])
            logits = self._step([_Part(columns[0], cache, kept, columns[1], whole.mask)])
            pieces.append(logits.view(batch, kept, self.vocabulary))
        return pieces[-1] if pieces[-1].shape[1] == whole.keep else torch.cat(pieces, 1)

    def _part(
        self, ids: np.ndarray, cache: Cache, keep: int, given: Tensor | None, mask: Tensor | None
    ) -> _Part:
        if not self.fits(cache, batch := len(ids)):
            raise ValueError(f"cache is not for this decoder and a batch of {batch}; use new_cache")
        if cache.is_torn:
            raise ValueError("cache was interrupted within a step; crop it, or use a new one")
        if (bad := _outside(ids, self._embedded)) is not None:
            raise IndexError(f"ids holds {bad}, but the vocabulary has {self._embedded} tokens")
        positions, rows = _positions(given, ids.shape, cache.length), self._positions
        if rows is not None and (bad := _outside(positions, rows)) is not None:
            raise ValueError(f"positions holds {bad}, but the rotary table has {rows} rows")
        return _Part(ids, cache, keep, positions, _mask(mask, batch, cache.length + ids.shape[1]))

    def _step(self, parts: list[_Part]) -> Tensor:
        states = [part.cache.reserve(part.ids.shape[1]) for part in parts]
        caches = [part.cache for part in parts for _ in range(part.cache.batch)]
        inputs, kept = [_inputs(parts, states, False)], sum(p.keep * len(p.ids) for p in parts)
        rows = len(inputs[0].ids)
        if 0 < kept < rows:
            inputs.append(_inputs(parts, states, True))
        has_mask = any(part.mask is not None for part in parts)
        key, plan = self._take_plan(Shape(rows, len(caches), kept, has_mask))
        logits = torch.empty(kept, self.vocabulary, dtype=self.description.dtype, device="cpu")
        scratch = borrow(plan.scratch_bytes)
        for part in parts:
            part.cache.is_torn = part.cache.is_overwritten
        plan.run(inputs, caches, scratch, logits.data_ptr())
        for part in parts:
            if self.description.long_frequencies is not None:
                part.cache.ids = np.hstack([part.cache.ids[:, : part.cache.length], part.ids])
            part.cache.length += part.ids.shape[1]
            part.cache.is_torn = False
        give_back(scratch)
        if len(self._plans) >= MAX_PLANS:
            self._plans.pop(next(iter(self._plans.copy())), None)  # the longest unused
        self._plans[key] = plan
        return logits

    def _take_plan(self, shape: Shape) -> tuple[Hashable, Plan]:
        """Out of the dict, so that no other thread runs it meanwhile."""
        model, fingerprint = self.description, fingerprinter()((), self._tensors)
        if fingerprint != self._checked or not fingerprint:
            model.check()
            if _sizes(model) != self._sizes:
                raise ValueError(
                    "the vocabulary or the key heads have been resized; make a new Decoder"
                )
            self._checked = fingerprint
            self._plans.clear()
        if (plan := self._plans.pop(key := (shape, threads(), self._checked), None)) is None:
            model.plan(planner := Planner(shape, model.dtype))
            plan = Plan(planner, work=shape.rows * len(model.blocks) * model.dim**2)
        return key, plan


def _run_no_calls() -> None:
    decode(NO_INTEGERS, 0, 0, NO_BYTES)


def _inputs(parts: list[_Part], states: list[np.ndarray], only_kept: bool) -> Inputs:
    """The kept rows of a sequence are its last, so they are a sequence with a longer past."""
    words: Any = Inputs([], [], [], [])
    rows = 0
    for (ids, cache, keep, positions, mask), records in zip(parts, states, strict=True):
        tokens = ids.shape[1]
        skipped = tokens - keep if only_kept else 0
        for row in range(cache.batch):
            sequence = Sequence(
                first_row=len(words.ids),
                tokens=tokens - skipped,
                past=cache.length + skipped,
                mask=0 if mask is None else mask[row].ctypes.data,
                states=records[row].ctypes.data,
                is_long=cache.is_long,
            )
            words.sequences.extend(sequence)
            words.ids.extend(ids[row, skipped:].tolist())
            words.positions.extend(positions[row, skipped:].tolist())
            words.rows.extend(range(rows + skipped, rows + tokens))
            rows += tokens
    return Inputs(*(np.array(own, np.int64) for own in words))


def _array(integers: Tensor) -> np.ndarray:
    """A copy, which cannot change after it is checked."""
    integers = contiguous(integers.long())
    return flat(integers).reshape(integers.shape).copy()


def _outside(values: np.ndarray, count: int) -> int | None:
    """The first that is no index into so many things."""
    is_bad = values.view(np.uint64) >= count
    return int(values[is_bad][0]) if is_bad.any() else None


def _positions(given: Tensor | None, shape: tuple[int, ...], past: int) -> np.ndarray:
    if given is None:
        positions = np.arange(past, past + shape[1])[None]
    else:
        check("positions", given, _INTEGERS)
        if given.shape not in (shape, (1, shape[1])):
            raise ValueError(f"positions has shape {list(given.shape)}, but ids {list(shape)}")
        positions = _array(given)
    return positions if len(positions) == shape[0] else positions.repeat(shape[0], 0)


def _mask(mask: Tensor | None, batch: int, length: int) -> np.ndarray | None:
    """None if it hides nothing."""
    if mask is None:
        return None
    check("mask", mask, (torch.bool, torch.uint8, *_INTEGERS))
    if mask.shape != (batch, length):
        raise ValueError(f"mask has shape {list(mask.shape)}, but must have {[batch, length]}")
    return None if mask.all() else (mask != 0).contiguous().numpy()
