"""The gated delta rule. A head's memory S is a matrix [key width, value width], and for each token

    S = decay * S;  S += outer(k, rate * (v - k @ S));  out = q @ S

with k of length one, and q of length one over the root of its width. A task takes one head through
all of one sequence's tokens, so its memory stays in cache.
"""

from collections.abc import Callable
from math import exp, log1p, sqrt
from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    LANES,
    Floats,
    Pointer,
    Singles,
    Task,
    fill,
    inline,
    load,
    multiply_add,
    prefetch_far,
    run,
    sigmoid,
    specialised,
    store,
    total,
)
from ..blocks.norm import NormJob
from ..states.recurrent import state_at
from ..step import Sequences

STRIP = 4 * LANES  # of the memory's columns at a time: with keys and queries, eight sums under way
EPS = 1e-6  # under the root of a length


def token_step(key_width: int, value_width: int) -> Callable[..., None]:
    is_whole, lanes = value_width % STRIP == 0, max(1 << (key_width - 1).bit_length(), LANES)

    @inline
    def advance(
        memory: Pointer, q: Pointer, k: Pointer, v: Pointer, decay: float, rate: float, out: Pointer
    ) -> None:
        """`q` and `k` may have any length. Both products read the memory as it was."""
        queries, keys = load(q, key_width, lanes), load(k, key_width, lanes)
        to_key = 1 / sqrt(total(keys * keys) + EPS)
        to_query = 1 / sqrt((total(queries * queries) + EPS) * key_width)
        overlap = total(queries * keys)
        for first in range(0, value_width, STRIP):
            left, strip = STRIP if is_whole else value_width - first, memory + first
            recalled = asked = fill(0.0, FLOAT32, STRIP)
            for i in range(key_width):
                row = load(strip + i * value_width, left, STRIP)
                recalled, asked = multiply_add(row, k[i], recalled), multiply_add(row, q[i], asked)
            change = (load(v + first, left, STRIP) - recalled * (decay * to_key)) * (rate * to_key)
            store(out + first, (asked * decay + change * overlap) * to_query, left)
            for i in range(key_width):
                row = load(strip + i * value_width, left, STRIP) * decay
                store(strip + i * value_width, multiply_add(change, k[i], row), left)

    return advance


class DeltaJob(NamedTuple):
    sequences: Sequences
    memory: int  # the state's word
    mixed: Singles  # [rows, queries | keys | values]
    gates: Singles  # [rows, heads, value width]
    decays: Singles  # [rows, heads], before their bias and softplus
    rates: Singles  # the same, before their sigmoid
    decay_bias: Floats  # [heads]
    log_speed: Floats
    out: Singles  # as the gates
    norm_kernel: int
    norm: NormJob  # of `out`, in place
    key_heads: int
    heads: int
    is_silu: bool  # of the gates, and otherwise the sigmoid


@specialised
def delta_kernel(key_width: int, value_width: int) -> Task:
    advance = token_step(key_width, value_width)

    def delta(job: DeltaJob, task: int) -> None:
        number, head = divmod(task, job.heads)
        sequence, keys = job.sequences.each[number], job.key_heads * key_width
        memory = state_at(sequence, job.memory) + head * key_width * value_width
        for i in range(key_width):  # strips would fetch it in an order that no CPU foresees
            prefetch_far(memory + i * value_width, value_width)
        speed, key_head = exp(job.log_speed[head]), head * job.key_heads // job.heads
        for row in range(sequence.first_row, sequence.first_row + sequence.tokens):
            mixed, at = (
                job.mixed + row * (2 * keys + job.heads * value_width),
                row * job.heads + head,
            )
            q, v = mixed + key_head * key_width, mixed + (2 * keys + head * value_width)
            time, out = job.decays[at] + job.decay_bias[head], job.out + at * value_width
            decay = exp(-speed * (max(time, 0.0) + log1p(exp(-abs(time)))))
            advance(memory, q, q + keys, v, decay, 1 / (1 + exp(-job.rates[at])), out)
            run(job.norm_kernel, job.norm, at)
            for i in range(0, value_width, LANES):
                gate = load(job.gates + (at * value_width + i), value_width - i)
                share = gate * sigmoid(gate) if job.is_silu else sigmoid(gate)
                store(out + i, load(out + i, value_width - i) * share, value_width - i)

    return delta
