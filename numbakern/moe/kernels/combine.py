"""Adding up each token's slots: out[t] = sum(weights[t, a] * results[slot_of[t, a]] for a)."""

from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    LANES,
    Floats,
    Integers,
    Singles,
    exists,
    fill,
    kernel,
    load,
    multiply_add,
    store,
)

TASK_CHANNELS = 512
WIDTH = 4 * LANES  # several registers for each look-up of a slot and its weight


class CombineJob(NamedTuple):
    results: Singles  # [slots, D]
    results_stride: int
    slot_of: Integers  # [T, A]
    weights: Singles  # [T, A], or null for ones
    out: Floats  # [T, D]
    chosen: int
    dim: int


@kernel
def combine_kernel(job: CombineJob, task: int) -> None:
    token, part = divmod(task, (job.dim + TASK_CHANNELS - 1) // TASK_CHANNELS)
    stop = min((part + 1) * TASK_CHANNELS, job.dim)
    for k in range(part * TASK_CHANNELS, stop, WIDTH):
        y = fill(0.0, FLOAT32, WIDTH)
        for choice in range(token * job.chosen, (token + 1) * job.chosen):
            result = load(
                job.results + (job.slot_of[choice] * job.results_stride + k), stop - k, WIDTH
            )
            y = multiply_add(result, job.weights[choice] if exists(job.weights) else 1.0, y)
        store(job.out + (token * job.dim + k), y, stop - k)
