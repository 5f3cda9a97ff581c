"""The gated delta rule over whole sequences, forward and backward, one head at a time.

With q and k at their normal lengths, the memory S before a token, and its gradient G after it:

    forward                             backward
    miss = v - decay * k @ S            G += outer(q, d_out)
    change = rate * miss                d_change = k @ G
    S' = decay * S + outer(k, change)   d_v = rate * d_change;  d_rate = d_change @ miss
    out = q @ S'                        d_q = S' @ d_out;  d_k = G @ change - decay * S @ d_v
                                        G = decay * (G - outer(k, d_v));  d_log_decay = sum(G * S)

So going back needs the memory of every token, which is too much to keep. A first pass keeps it at
the start of each *stretch* of tokens. Then each stretch is computed again, just before its turn.
"""

from collections.abc import Callable
from math import exp, sqrt
from typing import NamedTuple

from ..codegen import (
    FLOAT32,
    LANES,
    Pointer,
    Singles,
    Task,
    Vector,
    copy,
    fill,
    inline,
    load,
    multiply_add,
    outline,
    specialised,
    stack,
    store,
    total,
)
from ..decoder.kernels.delta import EPS, STRIP, token_step


class Sizes(NamedTuple):
    batch: int
    tokens: int
    key_heads: int
    heads: int


class Operands(NamedTuple):
    """Or their gradients, of which those of `q` and `k` have a row for each of all the heads."""

    q: Singles  # [batch, tokens, key heads, key width]
    k: Singles
    v: Singles  # [batch, tokens, heads, value width]
    log_decays: Singles  # [batch, tokens, heads]
    rates: Singles
    memory: Singles  # [batch, heads, key width, value width]


class ForwardJob(NamedTuple):
    sizes: Sizes
    x: Operands  # whose memory is changed in place
    out: Singles  # as `v`


class BackwardJob(NamedTuple):
    sizes: Sizes
    x: Operands
    d_out: Singles
    d: Operands  # whose memory starts as the last memory's gradient, and ends as the first's
    history: Singles  # [tasks, stretches + stretch, key width, value width]
    stretch: int
    tasks: int  # each takes every so many of the batch's heads


def _rows(key_width: int, value_width: int) -> Callable[..., Operands]:
    @inline
    def rows_at(x: Operands, sizes: Sizes, key_heads: int, number: int, token: int) -> Operands:
        """For head `number` of the batch's."""
        sequence, head = divmod(number, sizes.heads)
        row = sequence * sizes.tokens + token
        key = (row * key_heads + head * key_heads // sizes.heads) * key_width
        at, memory = row * sizes.heads + head, x.memory + number * key_width * value_width
        return Operands(
            x.q + key, x.k + key, x.v + at * value_width, x.log_decays + at, x.rates + at, memory
        )

    return rows_at


def _step(key_width: int, value_width: int) -> Callable[..., None]:
    advance = token_step(key_width, value_width)

    @outline
    def step(memory: Pointer, x: Operands, out: Pointer) -> None:
        advance(memory, x.q, x.k, x.v, exp(x.log_decays[0]), x.rates[0], out)

    return step


def _step_back(key_width: int, value_width: int) -> Callable[..., None]:
    is_whole, padded = value_width % STRIP == 0, -(-value_width // STRIP) * STRIP

    @inline
    def unnormalise(gradient: Pointer, x: Vector, factor: float) -> None:
        """From the gradient of `x * factor`, where the factor falls with the length of `x`."""
        given = load(gradient, None, key_width)
        along = total(given * x) / (total(x * x) + EPS)
        store(gradient, (given - x * along) * factor)

    @outline
    def step_back(memory: Pointer, x: Operands, d_out: Pointer, d: Operands) -> None:
        queries, keys = load(x.q, None, key_width), load(x.k, None, key_width)
        to_key = 1 / sqrt(total(keys * keys) + EPS)
        to_query = 1 / sqrt((total(queries * queries) + EPS) * key_width)
        q, k, changes = stack(FLOAT32, key_width), stack(FLOAT32, key_width), stack(FLOAT32, padded)
        store(q, queries * to_query)
        store(k, keys * to_key)
        overlap = total(queries * keys) * to_query * to_key
        decay, rate = exp(x.log_decays[0]), x.rates[0]

        d_rate = d_overlap = fill(0.0, FLOAT32, STRIP)
        for j in range(0, value_width, STRIP):
            left = STRIP if is_whole else value_width - j
            recalled, asked = fill(0.0, FLOAT32, STRIP), load(d_out + j, left, STRIP)
            d_change = asked * overlap
            for i in range(key_width):
                at = i * value_width + j
                recalled = multiply_add(load(memory + at, left, STRIP), k[i], recalled)
                d_change = multiply_add(load(d.memory + at, left, STRIP), k[i], d_change)
            miss = load(x.v + j, left, STRIP) - recalled * decay
            store(changes + j, miss * rate)
            store(d.v + j, d_change * rate, left)
            d_rate = multiply_add(d_change, miss, d_rate)
            d_overlap = multiply_add(asked, miss, d_overlap)
        d.rates[0], through_change = total(d_rate), total(d_overlap) * rate

        d_log_decay = fill(0.0, FLOAT32)
        for i in range(key_width):
            d_q = gained = lost = kept = fill(0.0, FLOAT32)
            query, key = fill(q[i], FLOAT32), fill(-k[i], FLOAT32)
            for j in range(0, value_width, LANES):
                left, at = LANES if is_whole else value_width - j, i * value_width + j
                old = load(memory + at, left)
                asked, d_v = load(d_out + j, left), load(d.v + j, left)
                g = multiply_add(asked, query, load(d.memory + at, left))
                d_q, lost = multiply_add(old, asked, d_q), multiply_add(old, d_v, lost)
                gained = multiply_add(g, load(changes + j), gained)
                g = multiply_add(d_v, key, g) * decay
                kept = multiply_add(g, old, kept)
                store(d.memory + at, g, left)
            d.q[i] = total(d_q) * decay + k[i] * through_change
            d.k[i] = total(gained - lost * decay)
            d_log_decay += kept
        d.log_decays[0] = total(d_log_decay)
        unnormalise(d.q, queries, to_query)
        unnormalise(d.k, keys, to_key)

    return step_back


@specialised
def forward_kernel(key_width: int, value_width: int) -> Task:
    """A task is one head of one sequence."""
    rows_at, step = _rows(key_width, value_width), _step(key_width, value_width)

    def delta_rule(job: ForwardJob, task: int) -> None:
        sizes = job.sizes
        sequence, head = divmod(task, sizes.heads)
        for token in range(sizes.tokens):
            x = rows_at(job.x, sizes, sizes.key_heads, task, token)
            at = (sequence * sizes.tokens + token) * sizes.heads + head
            step(x.memory, x, job.out + at * value_width)

    return delta_rule


@specialised
def backward_kernel(key_width: int, value_width: int) -> Task:
    rows_at, size = _rows(key_width, value_width), key_width * value_width
    step, step_back = _step(key_width, value_width), _step_back(key_width, value_width)

    @inline
    def replay(
        job: BackwardJob, number: int, first: int, stop: int, every: int, kept: Pointer
    ) -> None:
        """`kept` has the memory before token `first`. Append that before each `every`-th token."""
        unused = stack(FLOAT32, value_width)
        for start in range(first, stop - every, every):
            copy(kept + size, kept, size)
            kept = kept + size
            for token in range(start, start + every):
                step(kept, rows_at(job.x, job.sizes, job.sizes.key_heads, number, token), unused)

    def delta_rule_back(job: BackwardJob, task: int) -> None:
        sizes, stretch = job.sizes, job.stretch
        stretches = -(-sizes.tokens // stretch)
        starts = job.history + task * (stretches + stretch) * size
        recent = starts + stretches * size
        for number in range(task, sizes.batch * sizes.heads, job.tasks):
            sequence, head = divmod(number, sizes.heads)
            copy(starts, job.x.memory + number * size, size)
            replay(job, number, 0, sizes.tokens, stretch, starts)
            for part in range(stretches - 1, -1, -1):
                first, stop = part * stretch, min((part + 1) * stretch, sizes.tokens)
                copy(recent, starts + part * size, size)
                replay(job, number, first, stop, 1, recent)
                for token in range(stop - 1, first - 1, -1):
                    x = rows_at(job.x, sizes, sizes.key_heads, number, token)
                    d = rows_at(job.d, sizes, sizes.heads, number, token)
                    at = (sequence * sizes.tokens + token) * sizes.heads + head
                    step_back(recent + (token - first) * size, x, job.d_out + at * value_width, d)

    return delta_rule_back
