"""The loops of attention for all sequences of a step, from their queries, keys and values on."""

from typing import Annotated, Any, NamedTuple

from numba import njit, prange

from ...codegen import (
    INT8,
    INT64,
    Floats,
    Pointer,
    Singles,
    Typed,
    View,
    exists,
    inline,
    keep_failure,
    pointer,
    put,
    run,
    stack,
    threaded,
)
from ...codegen.records import words_in
from ..blocks.norm import Norm, NormJob, norm_kernel
from ..blocks.rotary import Rotary, turn
from ..cache import Cache
from ..planning import Planner, Room, Stop
from ..step import Sequences, owner, sequence_of
from .decoding import STATE, merge_kernel
from .heads import AttendJob, Chosen, Heads, Shelf, ShelveJob
from .prompts import QUERIES

MAX_HEAD_DIM = 640  # a block of queries and their sums then fit a stack of 512 kB
MAX_DECODED_TOKENS = 4  # of a sequence; more share their keys in the prompt kernel
# Keys are split among tasks by their number alone, so that no bit depends on the thread count.
SPLIT_TOKENS, MAX_SPLITS, ENOUGH_HEADS = 1024, 16, 8
NO_WINDOW = (1 << 31) - 1


class Operand(NamedTuple):
    """Queries, keys or values, as they come from their projection."""

    rows: Singles = 0  # [rows, heads, width], or null if there are no new ones to keep
    norm_kernel: int = 0
    norm_runs: int = 0  # in a row
    norm: NormJob = NormJob(0, 0, 0)


def operand(rows: Room, width: int, norm: Norm | None) -> Operand:
    if norm is None:
        return Operand(rows)
    return Operand(rows, norm_kernel.address, width // norm.width, norm.job(rows, rows))


class Share(NamedTuple):
    """One sequence's part of the work."""

    first_task: int
    first_merge: int
    kernel: int
    job: AttendJob


class AttentionJob(NamedTuple):
    queries: Operand
    keys: Operand
    values: Operand
    out: Singles  # [rows, key heads, group, value width]
    key_heads: int
    group: int
    scale: float
    shelf: int  # its word among a sequence's states
    turns: Singles
    window: int = NO_WINDOW
    sinks: Floats = Typed()
    chosen: Chosen = Chosen(0, 0)  # for sequences of `stride` tokens or more
    # `attend` fills in the rest.
    rows: int = 0
    sequences: Sequences = Sequences(0, 0)
    width: int = 0
    value_width: int = 0
    pairs: int = 0
    neighbours: bool = False
    split_tokens: int = 0
    merge: int = 0  # the kernel's address
    shares: Annotated[Any, Share] = 0  # room for each sequence's
    partials: Singles = 0


_SHARE_WORDS = words_in(Share)


@inline
def _prepare(j: Pointer, x: Operand, heads: int, pairs: int, row: int) -> Singles:
    """Normalise and turn one row's heads, in place, and return where they start."""
    for task in range(row * x.norm_runs, (row + 1) * x.norm_runs):
        run(x.norm_kernel, x.norm, task)
    for head in range(row * heads, (row + 1) * heads):
        turn(x.rows + head * j[0].width, j[0].turns + 2 * row * pairs, pairs, j[0].neighbours)
    return x.rows + row * heads * j[0].width


@inline
def _take_in(j: Pointer, row: int) -> int:
    """Ready a row's queries, and keep its keys and values. Returns its sequence, from 1, if not."""
    number, heads, width = sequence_of(j[0].sequences, row), j[0].key_heads, j[0].width
    sequence, failed = j[0].sequences.each[number], 0
    shelf = pointer(sequence.states + j[0].shelf, Shelf)[0]
    token, stride = sequence.past + row - sequence.first_row, shelf.head_stride
    _prepare(j, j[0].queries, heads * j[0].group, j[0].pairs, row)
    if exists(j[0].keys.rows):
        keys = _prepare(j, j[0].keys, heads, j[0].pairs, row)
        failed |= run(shelf.shelve, ShelveJob(keys, shelf.keys, stride, heads, width), token)
    if exists(j[0].values.rows):
        values = _prepare(j, j[0].values, heads, 0, row)
        failed |= run(shelf.shelve, ShelveJob(values, shelf.values, stride, heads, width), token)
    return failed * (number + 1)


@inline
def _share_out(j: AttentionJob) -> tuple[int, int]:
    """Fill `j.shares`. Returns how many tasks attend, and how many merge."""
    tasks, merges, partials, heads = 0, 0, j.partials, j.key_heads * j.group
    for number in range(j.sequences.size):
        first_row, tokens, past, mask, states, _ = j.sequences.each[number]
        shelf, splits, (lists, stride) = pointer(states + j.shelf, Shelf)[0], 1, j.chosen
        has_lists, is_short = 0 < stride <= past + tokens, tokens <= MAX_DECODED_TOKENS
        seen = min(past + tokens, stride if has_lists else j.window)
        while is_short and splits < MAX_SPLITS and splits * j.split_tokens < seen:
            splits *= 2
        job = AttendJob(
            queries=j.queries.rows + first_row * heads * j.width,
            shelf=shelf,
            past=past,
            tokens=tokens,
            key_heads=j.key_heads,
            group=j.group,
            scale=j.scale,
            window=j.window,
            mask=pointer(0, INT8) if has_lists else mask,
            chosen=Chosen(lists + first_row * stride if has_lists else pointer(0, INT64), stride),
            sinks=j.sinks,
            out=j.out + first_row * heads * j.value_width,
            splits=splits,
            partials=partials,
        )
        if is_short or has_lists:
            put(j.shares + number, Share(tasks, merges, shelf.decode, job))
            tasks, merges = tasks + tokens * j.key_heads * splits, merges + tokens * heads
            partials = partials + tokens * heads * splits * (j.value_width + STATE)
        else:
            put(j.shares + number, Share(tasks, merges, shelf.prompt, job))
            tasks += j.key_heads * -(-tokens * j.group // QUERIES)
    return tasks, merges


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def attention(_: int, job_at: int) -> int:
    j, failure = pointer(job_at, AttentionJob), stack(INT64, 1)
    put(failure, 0)
    for row in prange(j[0].rows):
        keep_failure(failure, _take_in(j, row))
    if failure[0]:
        return failure[0]
    (tasks, merges), shares, count = _share_out(j[0]), j[0].shares, j[0].sequences.size
    for task in prange(tasks):
        share = shares + owner(pointer(shares, INT64), _SHARE_WORDS, count, task)
        run(share[0].kernel, share[0].job, task - share[0].first_task)
    for task in prange(merges):
        merged = shares + owner(pointer(shares, INT64) + 1, _SHARE_WORDS, count, task)
        run(j[0].merge, merged[0].job, task - merged[0].first_merge)
    return 0


def attend(
    planner: Planner, job: AttentionJob, heads: Heads, rotary: Rotary, state: int, start: int
) -> None:
    """If float16 cannot hold a key or a value, `state` widens, and calls from `start` on repeat."""

    def widen(_: View, cache: Cache) -> None:
        keys: Any = cache.states[state]
        keys.widen()
        cache.refresh()

    sequences, value_width = planner.shape.sequences, heads.value_width
    splits = min(planner.rows, MAX_DECODED_TOKENS * sequences) * MAX_SPLITS
    splits += planner.rows * heads.are_chosen
    job = job._replace(
        rows=planner.rows,
        sequences=planner.sequences,
        width=heads.width,
        value_width=value_width,
        pairs=rotary.pairs,
        neighbours=rotary.neighbours,
        split_tokens=SPLIT_TOKENS * min(job.key_heads, ENOUGH_HEADS) // ENOUGH_HEADS,
        merge=merge_kernel(value_width).address,
        shares=planner.bytes(8 * _SHARE_WORDS * sequences),
        partials=planner.room(job.key_heads * job.group * (value_width + STATE), splits),
    )
    planner.call(attention, job, Stop(widen, resume=start))
