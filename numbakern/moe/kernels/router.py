"""The router: logits in float32, then each token's largest, with their softmax weights."""

from math import exp
from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    LANES,
    TARGET,
    Floats,
    Format,
    Integers,
    Pointer,
    Singles,
    Task,
    across,
    convert,
    down,
    exists,
    fill,
    inline,
    kernel,
    load,
    multiply_add,
    pointer,
    repeat,
    specialised,
    stack,
    store,
    totals,
)

EXPERTS = 4  # in a tile of logits
TOKENS = 4 if TARGET.registers == 32 else 2
TILE = EXPERTS * TOKENS


class LogitsJob(NamedTuple):
    x: int  # the address of [tokens, dim]
    gate: int  # the address of [experts, dim]
    scales: Floats  # [experts], or null for a float gate
    bias: Floats  # [experts], or null
    logits: Singles  # [tokens, experts]
    tokens: int
    experts: int
    dim: int
    task_experts: int  # a task is this many experts for TOKENS tokens


@inline
def logits_task(job: LogitsJob, x: Pointer, gate: Pointer, task: int) -> None:
    """`x` and `gate` are the job's, with their formats."""
    tile, part = divmod(task, (job.experts + job.task_experts - 1) // job.task_experts)
    dim, tokens, sums = job.dim, min(job.tokens - tile * TOKENS, TOKENS), stack(FLOAT32, TILE)
    inputs = across(x + tile * TOKENS * dim, dim, tokens - 1, TOKENS)
    start = part * job.task_experts
    for first in range(start, min(start + job.task_experts, job.experts), EXPERTS):
        experts = min(job.experts - first, EXPERTS)
        rows = down(gate + first * dim, dim, experts - 1, EXPERTS)
        lanes = repeat(fill(0.0, FLOAT32), EXPERTS, TOKENS)
        for k in range(0, dim, LANES):
            weights = convert(load(rows + k, dim - k), FLOAT32)
            lanes = multiply_add(weights, load(inputs + k, dim - k), lanes)
        store(sums, totals(lanes))
        for expert in range(experts):
            scale = job.scales[first + expert] if exists(job.scales) else 1.0
            bias = job.bias[first + expert]
            for token in range(tokens):
                place = (tile * TOKENS + token) * job.experts + first + expert
                job.logits[place] = sums[token * EXPERTS + expert] * scale + bias


@specialised
def logits_kernel(x_format: Format, gate_format: Format) -> Task:
    def logits(job: LogitsJob, task: int) -> None:
        logits_task(job, pointer(job.x, x_format), pointer(job.gate, gate_format), task)

    return logits


class ChooseJob(NamedTuple):
    logits: Singles  # [tokens, experts]
    indices: Integers  # [tokens, chosen]
    weights: Singles  # [tokens, chosen]
    experts: int
    chosen: int
    renormalize: bool


@inline
def choose(job: ChooseJob, token: int) -> None:
    logits = job.logits + token * job.experts
    best, weights = job.indices + token * job.chosen, job.weights + token * job.chosen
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


@kernel
def choose_kernel(job: ChooseJob, token: int) -> None:
    choose(job, token)
