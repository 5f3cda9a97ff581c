"""Causal attention with rotary positions, and the keys and values that it keeps."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import torch
from numba import njit, prange
from torch import Tensor

from ...codegen import (
    INT64,
    Floats,
    Pointer,
    Singles,
    View,
    inline,
    keep_failure,
    pointer,
    put,
    run,
    stack,
    threaded,
)
from ...codegen.records import words_in
from ...quantized.stored import check_rows
from ...runtime.tensors import FLOAT_DTYPES, FORMATS, check_storage, floats_of
from ..cache import Cache, State, zeros
from ..kernels.decoding import STATE, decode_kernel, merge_kernel
from ..kernels.heads import AttendJob, Shelf, ShelveJob, shelve_kernel
from ..kernels.prompts import QUERIES, prompt_kernel
from ..planning import Planner, Room, Stop
from ..reference import Context
from ..step import Step, owner, sequence_of
from .linear import Linear, project
from .norm import Norm, NormJob, norm_kernel
from .rotary import turn

if TYPE_CHECKING:
    from ..description import Description

MAX_HEAD_DIM = 256  # a block of queries then fits the stack
MAX_DECODED_TOKENS = 4  # of a sequence; more share their keys in the prompt kernel
SPLIT_TOKENS, MAX_SPLITS = 1024, 16  # by length alone, so that no bit depends on the thread count
SPARE_TOKENS = 64  # and a quarter more each time that the cache grows, so that copying costs little
_NO_WINDOW = (1 << 31) - 1


class KeysAndValues:
    """Each is [batch, key heads, room, width], grows in place, and starts at token `first`."""

    is_overwritten = False

    def __init__(self, keys: Tensor, values: Tensor, window: int | None, first: int = 0) -> None:
        self.keys, self.values, self.window, self.first = keys, values, window, first
        self.form: Hashable = keys.shape[1], keys.shape[3], window
        self._end, self._addresses = first + keys.shape[2], (0, 0)
        self.needs_saving = window is not None

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes

    def grow(self, length: int, more: int) -> bool:
        """If it must, and say so. It then drops what no query sees any more."""
        if is_full := length + more > self._end:
            self.hold(self.span(self._oldest_seen(length), length), length, more)
        return is_full

    def reserve(self, length: int, more: int) -> bool:
        self.grow(length, more)
        if (addresses := (self.keys.data_ptr(), self.values.data_ptr())) == self._addresses:
            return False
        for tensor in (self.keys, self.values):  # which move when they are shared with a process
            check_storage("the cache", tensor)
        self._addresses = addresses
        return True

    def records(self) -> list[tuple[int, ...]]:
        (batch, heads, room, width), size = self.keys.shape, self.keys.itemsize
        format, starts = FORMATS[self.keys.dtype], (self.keys.data_ptr(), self.values.data_ptr())
        kernels = shelve_kernel(format), decode_kernel(format, width), prompt_kernel(format, width)
        rest = room * width, *(kernel.address for kernel in kernels)
        return [
            Shelf(*(at + (row * heads * room - self.first) * width * size for at in starts), *rest)
            for row in range(batch)
        ]

    def _oldest_seen(self, length: int) -> int:
        """By the token that follows so many."""
        return max(length + 1 - self.window, 0) if self.window else 0

    def can_cut(self, length: int) -> bool:
        return self.first <= self._oldest_seen(length)

    def save(self, length: int) -> tuple[Tensor, ...]:
        seen = self.span(self._oldest_seen(length), length) if self.window else ()
        return tuple(part.clone() for part in seen)

    def restore(self, saved: tuple[Tensor, ...], length: int) -> None:
        self.hold(saved or self.span(self.first, self.first), length, 0)

    def span(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        start = max(start, self.first)
        at, count = start - self.first, stop - start
        return self.keys.narrow(2, at, count), self.values.narrow(2, at, count)

    def hold(self, parts: tuple[Tensor, ...], length: int, more: int) -> None:
        """Start again from a copy of these keys and values, which end at token `length`."""
        (batch, heads, _, width), held, dtype = self.keys.shape, parts[0].shape[2], self.keys.dtype
        if (
            held
            and parts[0].dtype != dtype
            and not all(p.to(dtype).isfinite().all() for p in parts)
        ):
            dtype = torch.float32
        room = (held + more) * 5 // 4 + SPARE_TOKENS
        keys, values = (zeros((batch, heads, room, width), dtype) for _ in parts)
        for target, source in zip((keys, values), parts, strict=True):
            target[:, :, :held] = source.detach()
        self.keys, self.values = keys, values
        self.first, self._end, self._addresses = length - held, length - held + room, (0, 0)

    def widen(self) -> None:
        """To float32, once a value has turned up that float16 cannot hold."""
        with torch.inference_mode(False):
            self.keys, self.values = self.keys.float(), self.values.float()


class HeadNorm(NamedTuple):
    kernel: int
    runs: int  # in a row; 0 for no norm
    job: NormJob


class Share(NamedTuple):
    """One sequence's part of the work."""

    first_task: int
    first_merge: int
    kernel: int
    job: AttendJob


class AttentionJob(NamedTuple):
    queries: Singles  # [rows, key heads, group, width]
    keys: Singles  # [rows, key heads, width]
    values: Singles
    out: Singles  # as the queries
    rows: int
    key_heads: int
    group: int
    width: int
    query_norm: HeadNorm
    key_norm: HeadNorm
    turns: Singles
    pairs: int
    neighbours: bool
    scale: float
    window: int
    sinks: Floats
    shelf: int  # its word among a sequence's states
    split_tokens: int
    merge: int  # the kernel's address
    shares: Annotated[Any, Share]  # room for each sequence's
    partials: Singles


_SHARE_WORDS = words_in(Share)


@inline
def _prepare(j: Pointer, x: Singles, heads: int, norm: HeadNorm, row: int) -> Singles:
    """Normalise and turn one row's heads, in place, and return where they start."""
    for task in range(row * norm.runs, (row + 1) * norm.runs):
        run(norm.kernel, norm.job, task)
    width, pairs = j[0].width, j[0].pairs
    for head in range(row * heads, (row + 1) * heads):
        turn(x + head * width, j[0].turns + 2 * row * pairs, pairs, j[0].neighbours)
    return x + row * heads * width


@inline
def _take_in(step: Step, j: Pointer, row: int) -> int:
    """Ready a row's queries, and keep its keys and values. Returns its sequence, from 1, if not."""
    number, heads, width = sequence_of(step, row), j[0].key_heads, j[0].width
    sequence = step.sequences[number]
    shelf = pointer(sequence.states + j[0].shelf, Shelf)[0]
    token, values = sequence.past + row - sequence.first_row, j[0].values + row * heads * width
    _prepare(j, j[0].queries, heads * j[0].group, j[0].query_norm, row)
    keys = _prepare(j, j[0].keys, heads, j[0].key_norm, row)
    failed = run(shelf.shelve, ShelveJob(keys, shelf.keys, shelf.head_stride, heads, width), token)
    job = ShelveJob(values, shelf.values, shelf.head_stride, heads, width)
    return (failed | run(shelf.shelve, job, token)) * (number + 1)


@inline
def _share_out(step: Step, j: AttentionJob) -> tuple[int, int]:
    """Fill `j.shares`. Returns how many tasks attend, and how many merge."""
    tasks, merges, partials, row_width = 0, 0, j.partials, j.key_heads * j.group * j.width
    for number in range(step.sequence_count):
        first_row, tokens, past, mask, states = step.sequences[number]
        shelf, splits = pointer(states + j.shelf, Shelf)[0], 1
        while splits < MAX_SPLITS and splits * j.split_tokens < min(past + tokens, j.window):
            splits *= 2
        job = AttendJob(
            queries=j.queries + first_row * row_width,
            shelf=shelf,
            past=past,
            tokens=tokens,
            key_heads=j.key_heads,
            group=j.group,
            scale=j.scale,
            window=j.window,
            mask=mask,
            sinks=j.sinks,
            out=j.out + first_row * row_width,
            splits=splits,
            partials=partials,
        )
        if tokens <= MAX_DECODED_TOKENS:
            put(j.shares + number, Share(tasks, merges, shelf.decode, job))
            tasks, merges = tasks + tokens * j.key_heads * splits, merges + tokens * j.key_heads
            partials = partials + tokens * j.key_heads * splits * j.group * (j.width + STATE)
        else:
            put(j.shares + number, Share(tasks, merges, shelf.prompt, job))
            tasks += j.key_heads * -(-tokens * j.group // QUERIES)
    return tasks, merges


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def attention(step_at: int, job_at: int) -> int:
    step, j, failure = pointer(step_at, Step)[0], pointer(job_at, AttentionJob), stack(INT64, 1)
    put(failure, 0)
    for row in prange(j[0].rows):
        keep_failure(failure, _take_in(step, j, row))
    if failure[0]:
        return failure[0]
    (tasks, merges), shares, count = _share_out(step, j[0]), j[0].shares, step.sequence_count
    for task in prange(tasks):
        share = shares + owner(pointer(shares, INT64), _SHARE_WORDS, count, task)
        run(share[0].kernel, share[0].job, task - share[0].first_task)
    for task in prange(merges):
        merged = shares + owner(pointer(shares, INT64) + 1, _SHARE_WORDS, count, task)
        run(j[0].merge, merged[0].job, task - merged[0].first_merge)
    return 0


def _head_norm(norm: Norm | None, at: Room, width: int) -> HeadNorm:
    if norm is None:
        return HeadNorm(0, 0, NormJob(0, 0, floats_of(None), 0.0, 0, 0))
    return HeadNorm(norm_kernel.address, width // len(norm.weight), norm.job(at, at))


class Attention(NamedTuple):
    """Causal, with rotary positions, and keys shared by groups of heads."""

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    scale: float | None = None  # of the scores; by default one over the root of a head's width
    window: int | None = None  # how many tokens a query sees, itself included
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax, and has no value
    query_norm: Norm | None = None  # as wide as one head, or as all
    key_norm: Norm | None = None

    def _width(self, model: "Description") -> int:
        return 2 * model.rotary.pairs

    def _scale(self, model: "Description") -> float:
        return self._width(model) ** -0.5 if self.scale is None else self.scale

    def reference(self, x: Tensor, context: Context) -> Tensor:
        model, _, positions, mask = context
        q, k, v = (projection.reference(x) for projection in self[:3])  # [B, T, heads * width]
        q = self.query_norm.reference(q) if self.query_norm else q
        k = self.key_norm.reference(k) if self.key_norm else k
        q, k, v = (t.unflatten(-1, (-1, self._width(model))).transpose(1, 2) for t in (q, k, v))
        q, k = (model.rotary.reference(t, positions) for t in (q, k))  # [B, heads, T, width]
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))

        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])  # [T, T]
        seen = (distance >= 0) & (distance < (self.window or torch.inf)) & mask[:, None, None]
        scores = (q @ k.mT * self._scale(model)).masked_fill(~seen, -torch.inf)
        sinks = x.new_full((1,), -1e30) if self.sinks is None else self.sinks.to(x.dtype)
        sinks = sinks[:, None, None].expand(*scores.shape[:-1], 1)
        shares = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        return self.out.reference((shares @ v).transpose(1, 2).flatten(2))

    def check(self, name: str, model: "Description") -> None:
        if not 0 < (width := self._width(model)) <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has heads of {width}, and they may be up to {MAX_HEAD_DIM}")
        queries, _ = self.query.check(f"{name}.query", None, model.dim)
        keys, _ = self.key.check(f"{name}.key", None, model.dim)
        if queries % keys or keys % width:
            raise ValueError(
                f"{name} has {queries} query and {keys} key channels, which are not whole groups "
                f"of heads of {width}, twice the number of frequencies"
            )
        self.value.check(f"{name}.value", keys, model.dim)
        self.out.check(f"{name}.out", model.dim, queries)
        if self.query_norm:
            self.query_norm.check(f"{name}.query_norm", width, queries)
        if self.key_norm:
            self.key_norm.check(f"{name}.key_norm", width, keys)
        if self.sinks is not None:
            check_rows(f"{name}.sinks", self.sinks, FLOAT_DTYPES, (queries // width,))
        if self.window is not None and not (isinstance(self.window, int) and self.window > 0):
            raise ValueError(f"{name}.window is {self.window!r}; use a positive integer, or None")

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        width = self._width(model)
        none = torch.empty(
            batch, len(self.key.weight) // width, 0, width, dtype=dtype, device="cpu"
        )
        return [KeysAndValues(none, none, self.window)]

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        turns, width, start = model.rotary.plan(planner), self._width(model), len(planner.calls)
        query_width, key_width = len(self.query.weight), len(self.key.weight)
        queries, keys, values, mixed = map(
            planner.room, (query_width, key_width, key_width, query_width)
        )
        (number, shelf), sequences = planner.state(Shelf), planner.shape.sequences
        splits = min(planner.rows, MAX_DECODED_TOKENS * sequences) * MAX_SPLITS

        def widen(_: View, cache: Cache) -> None:
            state: Any = cache.states[number]
            state.widen()
            cache.refresh()

        job = AttentionJob(
            queries=queries,
            keys=keys,
            values=values,
            out=mixed,
            rows=planner.rows,
            key_heads=key_width // width,
            group=query_width // key_width,
            width=width,
            query_norm=_head_norm(self.query_norm, queries, query_width),
            key_norm=_head_norm(self.key_norm, keys, key_width),
            turns=turns,
            pairs=model.rotary.pairs,
            neighbours=model.rotary.neighbours,
            scale=self._scale(model),
            window=min(self.window or _NO_WINDOW, _NO_WINDOW),
            sinks=floats_of(self.sinks),
            shelf=shelf,
            split_tokens=SPLIT_TOKENS,
            merge=merge_kernel(width).address,
            shares=planner.bytes(8 * _SHARE_WORDS * sequences),
            partials=planner.room(query_width // width * (width + STATE), splits),
        )
        project(planner, x, self[:3], (queries, keys, values))
        planner.call(attention, job, Stop(widen, resume=start))
        project(planner, mixed, [self.out], [out])
