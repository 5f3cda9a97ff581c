"""Attention for many tokens: softmax(Q @ K.T) @ V, a block of keys at a time, with no T x T matrix.

Arithmetic is the limit. A task takes QUERIES of one key head's, and gives each a lane. The softmax
then never crosses lanes, and both products are the same micro-kernel:

    scores[key, :] = sum(K[key, d] * queries[d, :] for d)
    sums[d, :]    += sum(V[key, d] * shares[key, :] for key)
"""

from collections.abc import Callable
from math import inf

from ...codegen import (
    FLOAT32,
    INT32,
    INT64,
    LANES,
    TARGET,
    Format,
    Pointer,
    Task,
    across,
    broadcast,
    down,
    exists,
    exp,
    fill,
    grid,
    inline,
    load,
    maximum,
    multiply_add,
    outline,
    pointer,
    prefetch,
    repeat,
    specialised,
    stack,
    store,
    where,
)
from .heads import NO_SCORE, AttendJob, Heads

QUERIES = 64
BLOCK = 32  # keys
SCORES = BLOCK * QUERIES
VECTORS = 4 if TARGET.registers == 32 else 2  # a tile is VECTORS x ROWS sums
ROWS = 4


def _product(row_stride: int, step_stride: int, adds: bool) -> Callable[..., None]:
    @outline
    def multiply(
        out: Pointer, a: Pointer, b: Pointer, rows: int, steps: int, kept: Pointer
    ) -> None:
        """out[row, :] = kept * out[row, :] + sum(a[row, step] * b[step, :] for step)"""
        for lane in range(0, QUERIES, VECTORS * LANES):
            columns = down(b + lane, LANES, VECTORS, VECTORS)
            for row in range(0, rows, ROWS):
                numbers = across(a + row * row_stride, row_stride, rows - 1 - row, ROWS)
                tile = grid(
                    across(out + (row * QUERIES + lane), QUERIES, rows - 1 - row, ROWS),
                    LANES,
                    VECTORS,
                )
                sums = repeat(fill(0.0, FLOAT32), VECTORS, ROWS)
                if adds:
                    sums = load(tile) * load(down(kept + lane, LANES, VECTORS, VECTORS))
                for step in range(steps):
                    scalars = broadcast(numbers + step * step_stride)
                    sums = multiply_add(load(columns + step * QUERIES), scalars, sums)
                store(tile, sums)

    return multiply


@inline
def _hide(job: AttendJob, scores: Pointer, places: Pointer, start: int, count: int) -> None:
    """`places` are the queries' own numbers in the cache."""
    for j in range(count):
        is_masked = exists(job.mask) and job.mask[start + j] == 0
        for lane in range(0, QUERIES, LANES):
            distance, at = load(places + lane) - (start + j), scores + (j * QUERIES + lane)
            is_seen = (distance >= 0) & (distance < (0 if is_masked else job.window))
            store(at, where(is_seen, load(at), -inf))


@inline
def _softmax(scores: Pointer, count: int, largest: Pointer, mass: Pointer, kept: Pointer) -> None:
    """Turn scores into shares, and say how much of the earlier sums is `kept` beside them."""
    for lane in range(0, QUERIES, LANES):
        top = before = load(largest + lane)
        for j in range(count):
            top = maximum(top, load(scores + (j * QUERIES + lane)))
        fraction = exp(before - top)
        sums = load(mass + lane) * fraction
        for j in range(count):
            shares = exp(load(scores + (j * QUERIES + lane)) - top)
            store(scores + (j * QUERIES + lane), shares)
            sums += shares
        store(largest + lane, top)
        store(mass + lane, sums)
        store(kept + lane, fraction)


@specialised
def prompt_kernel(format: Format, heads: Heads) -> Task:
    """`format` is the cache's."""
    width, value_width, values_from = heads.width, heads.value_width, heads.values_from
    score, weigh = _product(width, 1, adds=False), _product(1, width, adds=True)
    square, panel_size = width * QUERIES, BLOCK * width

    @inline
    def widen(source: Pointer, count: int, panel: Pointer) -> None:
        for j in range(count):
            prefetch(source + (j + BLOCK) * width, width)
            store(panel + j * width, load(source + j * width, None, width))

    def attend(job: AttendJob, task: int) -> None:
        queries, sums = stack(FLOAT32, square), stack(FLOAT32, square)
        panel, scores = stack(FLOAT32, panel_size), stack(FLOAT32, SCORES)
        largest, mass = stack(FLOAT32, QUERIES), stack(FLOAT32, QUERIES)
        kept, places, starts = stack(FLOAT32, QUERIES), stack(INT32, QUERIES), stack(INT64, QUERIES)
        all_queries, has_sink = job.tokens * job.group, exists(job.sinks)
        parts = (all_queries + QUERIES - 1) // QUERIES
        key_head = task // parts
        first = (parts - 1 - task % parts) * QUERIES  # the last see most, so they go first

        for lane in range(QUERIES):  # spare lanes repeat the last query
            token, member = divmod(min(first + lane, all_queries - 1), job.group)
            head = key_head * job.group + member
            starts[lane] = token * job.key_heads * job.group + head
            places[lane] = job.past + token
            largest[lane] = job.sinks[head] if has_sink else NO_SCORE
            mass[lane] = 1.0 if has_sink else 0.0
            for d in range(width):
                queries[d * QUERIES + lane] = job.queries[starts[lane] * width + d] * job.scale
                sums[d * QUERIES + lane] = 0.0

        earliest, latest = places[0], places[QUERIES - 1]
        for start in range(max(earliest + 1 - job.window, 0), latest + 1, BLOCK):
            count = min(latest + 1 - start, BLOCK)
            place = key_head * job.shelf.head_stride + start * width
            widen(pointer(job.shelf.keys, format) + place, count, panel)
            score(scores, panel, queries, count, width, kept)
            if exists(job.mask) or start + count - 1 > earliest or latest - start >= job.window:
                _hide(job, scores, places, start, count)
            _softmax(scores, count, largest, mass, kept)
            if not values_from:
                widen(pointer(job.shelf.values, format) + place, count, panel)
            weigh(sums, panel + values_from, scores, value_width, count, kept)

        for lane in range(min(all_queries - first, QUERIES)):
            share = 1 / (mass[lane] or 1.0)  # or it sees nothing
            for d in range(value_width):
                job.out[starts[lane] * value_width + d] = sums[d * QUERIES + lane] * share

    return attend
