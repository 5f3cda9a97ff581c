"""The router: logits in float32, then each token's largest, with their softmax weights."""

from math import exp
from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    INT8,
    LANES,
    TARGET,
    Floats,
    Format,
    Integers,
    Singles,
    Task,
    across,
    convert,
    down,
    fill,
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
from ...quantized.kernels.products import Matrices, matrix_at

EXPERTS = 4  # in a tile of logits
TOKENS = 4 if TARGET.registers == 32 else 2
TILE = EXPERTS * TOKENS


class LogitsJob(NamedTuple):
    x: Floats  # [tokens, dim]
    gate: Matrices  # [experts, dim], contiguous. A task is its `task_rows` for TOKENS tokens.
    logits: Singles  # [tokens, experts]
    tokens: int


@specialised
def logits_kernel(x_format: Format, gate_format: Format) -> Task:
    is_scaled = gate_format == INT8

    def logits(job: LogitsJob, task: int) -> None:
        how, gate = job.gate.reading[0], matrix_at(job.gate, 0)
        all_experts, dim = how.layout.rows, how.layout.channels
        tile, part = divmod(task, how.batch_tasks)
        tokens, sums = min(job.tokens - tile * TOKENS, TOKENS), stack(FLOAT32, TILE)
        inputs = across(pointer(job.x, x_format) + tile * TOKENS * dim, dim, tokens - 1, TOKENS)
        start = part * how.task_rows
        for first in range(start, min(start + how.task_rows, all_experts), EXPERTS):
            experts = min(all_experts - first, EXPERTS)
            rows = down(pointer(gate.codes, gate_format) + first * dim, dim, experts - 1, EXPERTS)
            lanes = repeat(fill(0.0, FLOAT32), EXPERTS, TOKENS)
            for k in range(0, dim, LANES):
                weights = convert(load(rows + k, dim - k), FLOAT32)
                lanes = multiply_add(weights, load(inputs + k, dim - k), lanes)
            store(sums, totals(lanes))
            for expert in range(experts):
                scale = gate.scales[first + expert] if is_scaled else 1.0
                bias = gate.bias[first + expert]
                for token in range(tokens):
                    place = (tile * TOKENS + token) * all_experts + first + expert
                    job.logits[place] = sums[token * EXPERTS + expert] * scale + bias

    return logits


class ChooseJob(NamedTuple):
    logits: Singles  # [tokens, experts]
    indices: Integers  # [tokens, chosen]
    weights: Singles  # [tokens, chosen]
    experts: int
    chosen: int
    renormalize: bool


@kernel
def choose_kernel(job: ChooseJob, token: int) -> None:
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
