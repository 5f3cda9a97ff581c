"""The router: logits in float32, then each token's largest, with their softmax weights."""

from math import exp
from typing import Any, NamedTuple

from ..codegen import (
    FLOAT32,
    LANES,
    TARGET,
    Floats,
    Format,
    Integers,
    Singles,
    across,
    convert,
    down,
    exists,
    fill,
    kernel,
    launch,
    load,
    multiply_add,
    pointer,
    repeat,
    specialised,
    stack,
    store,
    totals,
)
from .experts import MAX_EXPERTS

EXPERTS = 4  # in a tile of logits
TOKENS = 4 if TARGET.registers == 32 else 2
TILE = EXPERTS * TOKENS
LOGITS = TOKENS * MAX_EXPERTS


class LogitsJob(NamedTuple):
    x: int  # the address of [tokens, dim]
    first_token: int
    tokens: int
    gate: int  # the address of [experts, dim]
    scales: Floats  # [experts], or null for a float gate
    experts: int
    dim: int
    logits: Singles  # [tokens, experts]


@specialised
def logits_kernel(x_format: Format, gate_format: Format) -> Any:
    def logits(job: LogitsJob, task: int) -> None:
        first, dim = task * EXPERTS, job.dim
        experts = min(job.experts - first, EXPERTS)
        rows = down(pointer(job.gate, gate_format) + first * dim, dim, experts - 1, EXPERTS)
        x = across(pointer(job.x, x_format) + job.first_token * dim, dim, job.tokens - 1, TOKENS)
        lanes = repeat(fill(0.0, FLOAT32), EXPERTS, TOKENS)
        for k in range(0, dim, LANES):
            lanes = multiply_add(
                convert(load(rows + k, dim - k), FLOAT32), load(x + k, dim - k), lanes
            )
        sums = stack(FLOAT32, TILE)
        store(sums, totals(lanes))
        for expert in range(experts):
            scale = job.scales[first + expert] if exists(job.scales) else 1.0
            for token in range(job.tokens):
                job.logits[token * job.experts + first + expert] = (
                    sums[token * EXPERTS + expert] * scale
                )

    return logits


class RouteJob(NamedTuple):
    x: int
    indices: Integers  # [tokens, chosen]
    weights: Singles  # [tokens, chosen]
    gate: int
    scales: Floats
    tokens: int
    experts: int
    dim: int
    chosen: int
    renormalize: int
    logits_kernel: int
    logits_pool: int  # threads share out the experts when there are too few tokens


@kernel
def route_kernel(job: RouteJob, task: int) -> None:
    first, room = task * TOKENS, stack(FLOAT32, LOGITS)
    tokens = min(job.tokens - first, TOKENS)
    part = LogitsJob(job.x, first, tokens, job.gate, job.scales, job.experts, job.dim, room)
    launch(job.logits_kernel, part, (job.experts + EXPERTS - 1) // EXPERTS, job.logits_pool)

    for token in range(tokens):
        logits = room + token * job.experts
        best = job.indices + (first + token) * job.chosen
        weights = job.weights + (first + token) * job.chosen
        # An insertion sort of the best so far. A tie stays behind the lower index, and NaN goes
        # first, so that it spoils the token's weights.
        for expert in range(job.experts):
            logit, place = logits[expert], min(expert, job.chosen)
            while place > 0 and (logit > logits[best[place - 1]] or logit != logit):
                if place < job.chosen:
                    best[place] = best[place - 1]
                place -= 1
            if place < job.chosen:
                best[place] = expert

        top, mass = logits[best[0]], 0.0
        for i in range(job.chosen if job.renormalize else job.experts):
            mass += exp(logits[best[i] if job.renormalize else i] - top)
        for i in range(job.chosen):
            weights[i] = exp(logits[best[i]] - top) / mass
