"""The experts' forward pass for one chunk of tokens, in one native call.

    y[t] = sum(weights[t, a] * W2[e] @ activate(W1[e] @ x[t], W3[e] @ x[t]) for a, e in chosen[t])

T tokens of width D each choose A of E experts of inner width I. A slot is one such choice. Slots
are sorted by expert, so that each expert's weights are read once.
"""

from typing import Annotated, Any, NamedTuple

from ..codegen import (
    FLOAT32,
    LANES,
    Bytes,
    Floats,
    Integers,
    Singles,
    exists,
    fill,
    inline,
    kernel,
    launch,
    load,
    multiply_add,
    pointer,
    store,
)
from ..quantized.products import Matrices, Product, list_products
from ..quantized.projection import ELEMENTWISE_BYTES, Multiplier, multiply, pack, pool_for
from .activations import TASK_CHANNELS, ActivateJob

COMBINE_CHANNELS = 512
COMBINE_LANES = 4 * LANES  # several registers for each look-up of a slot and its weight


class CombineJob(NamedTuple):
    results: Singles  # [slots, D]
    slots: Integers  # [T, A]
    weights: Floats  # [T, A]
    out: Floats  # [T, D]
    chosen: int
    dim: int
    parts: int  # of a token; a task is one part of one token


@kernel
def combine(job: CombineJob, task: int) -> None:
    token, part = divmod(task, job.parts)
    for k in range(
        part * COMBINE_CHANNELS, min((part + 1) * COMBINE_CHANNELS, job.dim), COMBINE_LANES
    ):
        y = fill(0.0, FLOAT32, COMBINE_LANES)
        for choice in range(token * job.chosen, (token + 1) * job.chosen):
            result = load(
                job.results + (job.slots[choice] * job.dim + k), job.dim - k, COMBINE_LANES
            )
            y = multiply_add(result, job.weights[choice], y)
        store(job.out + (token * job.dim + k), y, job.dim - k)


class Sizes(NamedTuple):
    tokens: int
    chosen: int
    experts: int
    dim: int
    inner: int
    packed_x_stride: int
    packed_hidden_stride: int


class Workspace(NamedTuple):
    bad_choice: Integers  # [1]: the first choice whose expert does not exist, or -1
    starts: Integers  # [E + 2]: expert e has slots starts[e] to starts[e + 1]
    slots: Integers  # [T, A]: the slot of each choice
    x_rows: Integers  # for each slot, where in `packed_x` its token lies
    hidden_rows: Integers  # and where in `packed_hidden` it lies itself
    products: Annotated[Any, Product]
    packed_x: Bytes
    packed_hidden: Bytes
    floats: Singles  # first gate and up [2, slots, I], then the experts' results [slots, D]


class ExpertsJob(NamedTuple):
    x: Floats  # [T, D]
    indices: Integers  # [T, A]
    weights: Floats  # [T, A]
    out: Floats
    first: int  # token of those four, to start at
    w1: Matrices
    w2: Matrices
    w3: Matrices  # null codes if the experts have no gate
    limit: float
    activate: int
    combine: int
    sizes: Sizes
    work: Workspace
    using: Multiplier


@inline
def _sort_by_expert(indices: Any, sizes: Any, work: Any) -> int:
    """A counting sort that fills the workspace's tables. Returns a bad choice, or -1."""
    for expert in range(sizes.experts + 2):
        work.starts[expert] = 0
    for choice in range(sizes.tokens * sizes.chosen):
        expert = indices[choice]  # read once: another thread could change it after the check
        if not -sizes.experts <= expert < sizes.experts:
            return choice
        work.slots[choice] = expert % sizes.experts
        work.starts[work.slots[choice] + 2] += 1
    for expert in range(sizes.experts):
        work.starts[expert + 2] += work.starts[expert + 1]
    for choice in range(sizes.tokens * sizes.chosen):
        cursor = work.starts + (work.slots[choice] + 1)  # which ends as the next expert's start
        slot = cursor[0]
        cursor[0] = slot + 1
        work.slots[choice] = slot
        work.x_rows[slot] = choice // sizes.chosen * sizes.packed_x_stride
        work.hidden_rows[slot] = slot * sizes.packed_hidden_stride
    return -1


@kernel
def experts_kernel(job: ExpertsJob, _: int) -> None:
    sizes, work, using = job.sizes, job.work, job.using
    tokens, chosen, experts, dim, inner, x_stride, hidden_stride = sizes
    work.bad_choice[0] = _sort_by_expert(job.indices + job.first * chosen, sizes, work)
    if work.bad_choice[0] >= 0:
        return
    products, starts, hidden_count = work.products, work.starts, tokens * chosen * inner
    gate = work.floats
    up = gate + hidden_count if exists(job.w3.codes) else pointer(0, FLOAT32)

    pack(using, job.x + job.first * dim, tokens, dim, work.packed_x, x_stride)
    count = 0
    for weights, out in ((job.w1, gate), (job.w3, up)):
        if exists(out):
            count += list_products(
                products + count, weights, starts, experts, work.x_rows, out, inner
            )
    multiply(using, products, count, inner, dim, work.packed_x, inner)

    tasks = (hidden_count + TASK_CHANNELS - 1) // TASK_CHANNELS
    pool = pool_for(using, hidden_count * ELEMENTWISE_BYTES)
    launch(job.activate, ActivateJob(gate, up, hidden_count, job.limit), tasks, pool)

    pack(using, gate, tokens * chosen, inner, work.packed_hidden, hidden_stride)
    count = list_products(products, job.w2, starts, experts, work.hidden_rows, work.floats, dim)
    multiply(using, products, count, dim, inner, work.packed_hidden, dim)

    parts = (dim + COMBINE_CHANNELS - 1) // COMBINE_CHANNELS
    shares, y = job.weights + job.first * chosen, job.out + job.first * dim
    weighing = CombineJob(work.floats, work.slots, shares, y, chosen, dim, parts)
    launch(job.combine, weighing, tokens * parts, pool_for(using, tokens * chosen * dim))
