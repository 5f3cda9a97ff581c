"""Sparse attention's indexer: it pools keys in groups, and picks the best groups for each query.

Tokens that a mask hides do not count. A token's *rank* is its number among the others.
"""

from collections.abc import Hashable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ...codegen import (
    FLOAT32,
    LANES,
    Integers,
    Pointer,
    Singles,
    copy,
    exists,
    fill,
    inline,
    kernel,
    load,
    multiply_add,
    pointer,
    run,
    total,
)
from ...runtime.tensors import check_storage
from ..cache import State, zeros
from ..kernels.heads import Chosen
from ..planning import Planner, Room
from ..reference import Context
from ..states.recurrent import Recurrent, next_state, state_at
from ..step import Sequences, is_hidden, sequence_of
from .linear import Linear, project
from .norm import Norm, NormJob, norm_kernel
from .rotary import Rotary, turn

MAX_BUDGET = 1 << 16
WIDTH = 4 * LANES


class Pending(Recurrent):
    """[batch, group, width + 2 * pairs]: the keys and turns of the group so far, and then zeros."""


class _Record(NamedTuple):
    keys: Singles
    tokens: Integers  # by rank; filled in each step that has a mask


class Pooled:
    """`keys` is [batch, room, width], a key for each whole group."""

    is_overwritten = needs_saving = False

    def __init__(self, batch: int, width: int, group: int) -> None:
        self.form: Hashable = width, group
        self.group, self._addresses = group, (0, 0)
        self.hold(zeros((batch, 0, width), torch.float32), 0)

    @property
    def nbytes(self) -> int:
        return self.keys.nbytes + self._tokens.nbytes

    def hold(self, keys: Tensor, room: int) -> None:
        batch, held, width = keys.shape
        self.keys = zeros((batch, room, width), torch.float32)
        self.keys[:, :held] = keys
        self._tokens = zeros((batch, room * self.group), torch.int64)

    def reserve(self, length: int, more: int) -> bool:
        if (needed := (length + more) // self.group + 1) > self.keys.shape[1]:
            self.hold(self.keys, needed * 5 // 4 + 16)
        before, self._addresses = self._addresses, (self.keys.data_ptr(), self._tokens.data_ptr())
        check_storage("the cache", self.keys)
        return before != self._addresses

    def records(self) -> list[tuple[int, ...]]:
        both = zip(self.keys, self._tokens, strict=True)
        return [_Record(keys.data_ptr(), tokens.data_ptr()) for keys, tokens in both]

    def can_cut(self, length: int) -> bool:
        return True

    def save(self, length: int) -> tuple[Tensor, ...]:
        return ()

    def restore(self, saved: tuple[Tensor, ...], length: int) -> None:
        pass

    def separate(self, length: int) -> None:
        whole = self.keys[:, : length // self.group]
        self.hold(whole, whole.shape[1])


class _Entry(NamedTuple):
    score: float
    group: int


class IndexJob(NamedTuple):
    sequences: Sequences
    pending: int  # the words of the two states
    pooled: int
    queries: Singles  # [rows, heads, width], normalised
    keys: Singles  # [rows, width]
    turns: Singles
    counts: Integers  # [rows]: its rank plus one, or 0 if it is hidden
    best: Annotated[Any, _Entry]  # [rows, groups]
    chosen: Chosen
    norm_kernel: int
    key_norm: NormJob  # in place, on a row of `keys`
    heads: int
    width: int
    pairs: int
    neighbours: bool
    group: int
    groups: int  # that a query may choose


@kernel
def pool_kernel(job: IndexJob, number: int) -> None:
    sequence, width, stride = job.sequences.each[number], job.width, job.width + 2 * job.pairs
    pending, pooled = (
        state_at(sequence, job.pending),
        pointer(sequence.states + job.pooled, _Record)[0],
    )
    rank = sequence.past
    if exists(sequence.mask):
        seen = 0
        for token in range(sequence.past + sequence.tokens):
            pooled.tokens[seen] = token
            seen += sequence.mask[token] != 0
            rank -= token < sequence.past and sequence.mask[token] == 0
    for row in range(sequence.first_row, sequence.first_row + sequence.tokens):
        is_seen = not is_hidden(sequence, row - sequence.first_row)
        rank += is_seen
        job.counts[row], key = rank * is_seen, job.keys + row * width
        if is_seen:
            place = pending + (rank - 1) % job.group * stride
            copy(place, key, width)
            copy(place + width, job.turns + 2 * row * job.pairs, 2 * job.pairs)
        if is_seen and rank % job.group == 0:
            for i in range(width):
                mass = 0.0
                for member in range(job.group):
                    mass += pending[member * stride + i]
                key[i] = mass / job.group
            run(job.norm_kernel, job.key_norm, row)
            turn(key, pending + width, job.pairs, job.neighbours)
            copy(pooled.keys + (rank // job.group - 1) * width, key, width)
            for i in range(job.group * stride):
                pending[i] = 0.0


@inline
def _is_worse(a: _Entry, b: _Entry) -> bool:
    return a.score < b.score or (a.score == b.score and a.group > b.group)


@inline
def _replace_worst(heap: Pointer, size: int, entry: _Entry) -> None:
    at = 0
    while 2 * at + 1 < size:
        left, right = 2 * at + 1, min(2 * at + 2, size - 1)
        child = right if _is_worse(heap[right], heap[left]) else left
        if not _is_worse(heap[child], entry):
            break
        heap[at], at = heap[child], child
    heap[at] = entry


@kernel
def choose_kernel(job: IndexJob, row: int) -> None:
    sequence, width = job.sequences.each[sequence_of(job.sequences, row)], job.width
    if sequence.past + sequence.tokens < job.chosen.stride:  # it sees all
        return
    pooled, whole = pointer(sequence.states + job.pooled, _Record)[0], job.counts[row] // job.group
    queries, heap = job.queries + row * job.heads * width, job.best + row * job.groups
    for head in range(job.heads):
        turn(queries + head * width, job.turns + 2 * row * job.pairs, job.pairs, job.neighbours)
    size = min(whole, job.groups)
    for i in range(size):
        heap[i] = _Entry(-1.0, size - 1 - i)
    for group in range(whole if whole > size else 0):
        score, key = 0.0, pooled.keys + group * width
        for head in range(job.heads):
            sums, query = fill(0.0, FLOAT32, WIDTH), queries + head * width
            for k in range(0, width, WIDTH):
                left = width - k
                sums = multiply_add(load(query + k, left, WIDTH), load(key + k, left, WIDTH), sums)
            score += max(total(sums), 0.0)
        if score > heap[0].score:
            _replace_worst(heap, size, _Entry(score, group))

    chosen = job.chosen.tokens + row * job.chosen.stride
    chosen[0] = size * job.group + job.counts[row] % job.group
    for i in range(chosen[0]):
        rank = (
            heap[i // job.group].group if i < size * job.group else whole
        ) * job.group + i % job.group
        chosen[1 + i] = pooled.tokens[rank] if exists(sequence.mask) else rank


class Indexer(NamedTuple):
    """A query sees its best `budget // group` whole groups of tokens, and the tokens after all."""

    query: Linear
    key: Linear  # one head
    query_norm: Norm
    key_norm: Norm
    budget: int
    group: int

    def reference(self, x: Tensor, rotary: Rotary, context: Context) -> Tensor:
        """Which tokens each one sees: bool [B, T, T]."""
        seen, size = torch.zeros(*x.shape[:2], x.shape[1], dtype=torch.bool), self.group
        queries = self.query_norm.reference(self.query.reference(x))
        queries = queries.unflatten(-1, (-1, self.key.width)).transpose(1, 2)
        queries = rotary.reference(queries, context.positions)  # [B, heads, T, width]
        for b, mask in enumerate(context.mask):
            tokens = mask.nonzero()[:, 0]
            groups = tokens[: len(tokens) // size * size].view(-1, size)
            keys = self.key_norm.reference(self.key.reference(x[b])[groups].mean(1))
            keys = rotary.reference(keys[None, None], context.positions[b, groups[:, 0]][None])[
                0, 0
            ]
            for rank, token in enumerate(tokens):
                whole = (rank + 1) // size
                scores = (queries[b, :, token] @ keys[:whole].T).relu().sum(0)
                best = scores.sort(descending=True, stable=True).indices[: self.budget // size]
                seen[b, token, groups[best]] = seen[b, token, tokens[whole * size : rank + 1]] = (
                    True
                )
        return seen

    def check(self, name: str, dim: int, rotary: Rotary) -> None:
        width, _ = self.key.check(f"{name}.key", None, dim)
        if self.query.check(f"{name}.query", None, dim)[0] % width or width < 2 * rotary.pairs:
            raise ValueError(f"{name} needs whole heads of {width}, that hold the rotary pairs")
        self.query_norm.check(f"{name}.query_norm", width)
        self.key_norm.check(f"{name}.key_norm", width)
        sizes = self.group, self.budget
        if not (all(type(n) is int for n in sizes) and 0 < self.group <= self.budget <= MAX_BUDGET):
            raise ValueError(f"{name} needs integers with 0 < group <= budget <= {MAX_BUDGET}")

    def states(self, batch: int, rotary: Rotary) -> list[State]:
        pending = Pending(batch, self.group, self.key.width + 2 * rotary.pairs)
        return [pending, Pooled(batch, self.key.width, self.group)]

    def plan(self, planner: Planner, x: Room, rotary: Rotary) -> Chosen:
        queries, keys = planner.room(self.query.width), planner.room(self.key.width)
        groups, stride = self.budget // self.group, (self.budget // self.group + 1) * self.group
        project(planner, x, self[:2], (queries, keys))
        self.query_norm.plan(planner, queries, queries, planner.rows * self.query.width)
        job = IndexJob(
            sequences=planner.sequences,
            pending=next_state(planner),
            pooled=planner.state(_Record)[1],
            queries=queries,
            keys=keys,
            turns=rotary.plan(planner),
            counts=planner.room(2),
            best=planner.room(4 * groups),
            chosen=Chosen(planner.room(2 * stride), stride),
            norm_kernel=norm_kernel.address,
            key_norm=self.key_norm.job(keys, keys),
            heads=self.query.width // self.key.width,
            width=self.key.width,
            pairs=rotary.pairs,
            neighbours=rotary.neighbours,
            group=self.group,
            groups=groups,
        )
        planner.each(pool_kernel, job, planner.shape.sequences)
        planner.each(choose_kernel, job, planner.rows)
        return job.chosen
