"""Packed activations times row-major int8 weights, read where they lie.

    for t in tokens:
        for n in rows:
            out[t, n] = scales[n] * sum(codes[n, k] * x[t, k] for k in channels) + bias[n]

Lanes run along k, so a tile needs neither repacked weights nor a full vector of tokens, and one
kernel serves every token count. Each output is summed in one fixed order, whatever tile, task or
thread it falls to.
"""

from typing import Any

from ..codegen import (
    FLOAT32,
    INT32,
    LANES,
    TARGET,
    across,
    convert,
    dot,
    down,
    fill,
    inline,
    load,
    multiply_add,
    pointer,
    prefetch,
    repeat,
    specialised,
    stack,
    store,
    totals,
)
from .packing import BLOCK, BYTES, CODE_OFFSET, FIRST_SUMS, FLOATS, HEADER, Packing
from .products import MAX_TOKENS, MatmulJob

# A tile is ROWS x WIDE sums, and needs registers for ROWS weights, an activation and a product.
# Each widened weight is used WIDE times. Four rows are also enough streams to fill the memory bus.
ROWS = 4
WIDE = 6 if TARGET.registers == 32 else 2
NARROW = WIDE // 2
MAX_TASK_ROWS = 128
SUMS = MAX_TASK_ROWS * MAX_TOKENS
ACTIVATION_CACHE_BYTES = TARGET.cache_bytes // 2
PREFETCH_BYTES = 1024  # ahead of a stream: far enough to cover the latency of memory


def _tile(packing: Packing, width: int) -> Any:
    format, step, block_bytes = packing.format, packing.step, packing.block_bytes
    sum_format = FLOAT32 if packing is FLOATS else INT32
    offset = CODE_OFFSET if packing is BYTES else 0
    cells = ROWS * width

    @inline
    def widen(codes: Any) -> Any:
        return convert(codes ^ offset, format)

    @inline
    def tile(
        rows: Any,
        inputs: Any,
        offsets: Any,
        last: int,
        start: int,
        stop: int,
        sums: Any,
        ahead: int,
        pace: int,
    ) -> None:
        """Add channels `start` to `stop` of ROWS rows times `width` tokens to `sums`."""
        tokens = across(inputs, offsets, last, width)
        for first in range(start, stop, BLOCK):
            block = tokens + first // BLOCK * block_bytes
            codes, x = rows + first, pointer(block + HEADER, format)
            count = min(stop - first, BLOCK)
            whole = count - count % step
            lanes = repeat(load(pointer(block + FIRST_SUMS, sum_format)), ROWS, width)
            for k in range(0, whole, step):
                prefetch(rows + (ahead >> 8))
                ahead += pace
                lanes = dot(widen(load(codes + k, None, step)), load(x + k, None, step), lanes)
            if whole < count:
                rest = widen(load(codes + whole, count - whole, step))
                lanes = dot(rest, load(x + whole, None, step), lanes)
            scaled = convert(lanes, FLOAT32) * load(pointer(block, FLOAT32))
            store(sums, load(sums, None, cells) + totals(scaled))

    return tile


@specialised
def matmul_kernel(packing: Packing) -> Any:
    wide, narrow, single = (_tile(packing, width) for width in (WIDE, NARROW, 1))
    block_bytes, step = packing.block_bytes, packing.step

    def matmul(job: MatmulJob, task: int) -> None:
        product = job.products[task // job.tasks_per_product]
        first_row = task % job.tasks_per_product * job.task_size
        rows = min(job.rows - first_row, job.task_size)
        # A tile's rows lie `gap` apart, so that each is one long stream over the task's tiles.
        gap = (rows + ROWS - 1) // ROWS
        passes = (product.tokens + WIDE - 1) // WIDE
        tile_sums = ROWS * (1 if product.tokens == 1 else passes * WIDE)
        sums = stack(FLOAT32, SUMS)  # [gap, tokens, ROWS]
        for i in range(0, gap * tile_sums, LANES):
            store(sums + i, fill(0.0, FLOAT32))

        # Take as many channels at a time as keeps the tokens' activations in the cache.
        span = max(ACTIVATION_CACHE_BYTES // (product.tokens * block_bytes), 1) * BLOCK
        for start in range(0, job.channels, span):
            stop = min(start + span, job.channels)
            for row in range(gap):
                top = product.codes + (first_row + row) * product.row_stride
                codes = down(top, gap * product.row_stride, (rows - 1 - row) // gap, ROWS)
                lead = start + (PREFETCH_BYTES if passes == 1 else product.row_stride) << 8
                pace = (step << 8) // passes
                for index in range(passes):
                    token = index * WIDE
                    offsets, last = product.inputs + token, product.tokens - 1 - token
                    to = sums + (row * tile_sums + token * ROWS)
                    ahead = lead + index * pace * ((stop - start) // step)
                    if last == 0:
                        single(codes, job.inputs, offsets, last, start, stop, to, ahead, pace)
                    elif last < NARROW:
                        narrow(codes, job.inputs, offsets, last, start, stop, to, ahead, pace)
                    else:
                        wide(codes, job.inputs, offsets, last, start, stop, to, ahead, pace)

        line = stack(FLOAT32, MAX_TASK_ROWS)
        for token in range(product.tokens):
            for stream in range(ROWS):
                for row in range(gap):
                    line[stream * gap + row] = sums[row * tile_sums + token * ROWS + stream]
            for i in range(0, rows, LANES):
                n = first_row + i
                scales, bias = load(product.scales + n, rows - i), load(product.bias + n, rows - i)
                out = product.out + (token * job.out_stride + n)
                store(out, multiply_add(load(line + i), scales, bias), rows - i)

    return matmul
