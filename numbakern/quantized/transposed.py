"""Gradients times the transpose of row-major int8 weights, read where they lie.

    for t in tokens:
        for k in channels:
            out[t, k] += sum(grad[t, n] * scales[n] * codes[n, k] for n in rows)

Lanes run along k again, and each gradient is broadcast. A small panel of weights is widened to
float32 once for all the tokens, and never leaves the first-level cache.
"""

from ..codegen import (
    FLOAT32,
    LANES,
    TARGET,
    across,
    broadcast,
    convert,
    down,
    grid,
    kernel,
    load,
    multiply_add,
    pointer,
    prefetch,
    stack,
    store,
    untagged,
)
from .products import MatmulJob

# A tile is VECTORS x TOKENS sums, with registers left for VECTORS weights and a gradient.
VECTORS = 4 if TARGET.registers == 32 else 2
TOKENS = 6
PANEL_CHANNELS = VECTORS * LANES
PANEL_ROWS = 64
PANEL = PANEL_ROWS * PANEL_CHANNELS
TASK_CHANNELS = 256  # four cache lines of each row; `out` is padded to a multiple of the panel


@kernel
def transposed_matmul(job: MatmulJob, task: int) -> None:
    product = job.products[task // job.tasks_per_product]
    first_channel = task % job.tasks_per_product * job.task_size
    last_channel = min(first_channel + job.task_size, job.channels)
    panel = stack(FLOAT32, PANEL)
    for first_row in range(0, job.rows, PANEL_ROWS):
        rows = min(job.rows - first_row, PANEL_ROWS)
        for k in range(first_channel, last_channel, PANEL_CHANNELS):
            for n in range(rows):
                codes = product.codes + ((first_row + n) * product.row_stride + k)
                prefetch(codes + PANEL_ROWS * product.row_stride)
                weights = convert(load(codes, job.channels - k, PANEL_CHANNELS), FLOAT32)
                store(panel + n * PANEL_CHANNELS, weights * product.scales[first_row + n])

            weight_rows = down(panel, LANES, VECTORS, VECTORS)
            for token in range(0, product.tokens, TOKENS):
                last = product.tokens - 1 - token
                grads = pointer(across(job.inputs, product.inputs + token, last, TOKENS), FLOAT32)
                top = untagged(product.out, FLOAT32) + (token * job.out_stride + k)
                out = grid(across(top, job.out_stride, last, TOKENS), LANES, VECTORS)
                sums = load(out)
                for n in range(rows):
                    grad = broadcast(grads + (first_row + n))
                    sums = multiply_add(load(weight_rows + n * PANEL_CHANNELS), grad, sums)
                store(out, sums)
