"""Packed activations times row-major int8 weights, read where they lie.

    for t in tokens:
        for n in rows:
            out[t, n] = scales[n] * sum(codes[n, k] * x[t, k] for k in channels) + bias[n]

Lanes run along k, so a tile needs neither repacked weights nor a full vector of tokens, and one
kernel serves every token count. Each output is summed in one fixed order, whatever tile, task or
thread it falls to.
"""

from typing import Any, NamedTuple

from ..codegen import (
    FLOAT32,
    INT8,
    INT32,
    LANES,
    TARGET,
    Bytes,
    Integers,
    Singles,
    across,
    convert,
    dot,
    down,
    fill,
    inline,
    load,
    multiply_add,
    outline,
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

# A tile is rows x tokens sums, and needs registers for its weights, an activation and a product.
# For one or two tokens memory is the limit, and four rows are enough streams to fill the bus. For
# more it is arithmetic: a wide tile uses each widened weight often, even if it must be low to fit.
ROWS = 4
WIDE_ROWS = 4 if TARGET.registers == 32 else 2
WIDE, MEDIUM = 6, 4
MAX_TASK_ROWS = 128
SUMS = MAX_TASK_ROWS * MAX_TOKENS
ACTIVATION_CACHE_BYTES = TARGET.cache_bytes // 2
PREFETCH_BYTES = 768  # ahead of a stream: far enough to cover the latency of memory


class _Place(NamedTuple):
    """Where a tile lies. Rows and tokens past the last repeat it, and their sums go unused."""

    top: Bytes
    row_distance: int
    last_row: int
    inputs: Bytes
    offsets: Integers
    last_token: int
    start: int  # channel
    stop: int
    sums: Singles
    lead: int  # where along the rows to start prefetching
    pace: int


def _tile(packing: Packing, height: int, width: int) -> Any:
    format, step, block_bytes = packing.format, packing.step, packing.block_bytes
    sum_format = FLOAT32 if packing is FLOATS else INT32
    offset = CODE_OFFSET if packing is BYTES else 0
    cells = height * width

    @inline
    def widen(codes: Any) -> Any:
        return convert(codes ^ offset, format)

    @outline
    def add_block(codes: Any, x: Any, count: int, sums: Any, ahead: int, pace: int) -> None:
        """Add `count` channels of `height` rows times `width` tokens to `sums`.

        Meanwhile prefetch from `ahead` bytes along each row, `pace` bytes further with each vector.
        """
        header, k, whole = pointer(x, INT8) - HEADER, 0, count - count % step
        lanes = repeat(load(pointer(header + FIRST_SUMS, sum_format)), height, width)
        if whole < count:
            rest = widen(load(codes + whole, count - whole, step))
            lanes = dot(rest, load(x + whole, None, step), lanes)
        while k < whole:
            prefetch(codes + ahead)
            lanes = dot(widen(load(codes + k, None, step)), load(x + k, None, step), lanes)
            k, ahead = k + step, ahead + pace
        scaled = convert(lanes, FLOAT32) * load(pointer(header, FLOAT32))
        store(sums, load(sums, None, cells) + totals(scaled))

    @inline
    def tile(at: Any) -> None:
        rows, lead = down(at.top, at.row_distance, at.last_row, height), at.lead
        for first in range(at.start, at.stop, BLOCK):
            packed = at.inputs + (first // BLOCK * block_bytes + HEADER)
            x = pointer(across(packed, at.offsets, at.last_token, width), format)
            add_block(rows + first, x, min(at.stop - first, BLOCK), at.sums, lead - first, at.pace)
            lead += BLOCK // step * at.pace

    return tile


class _Task(NamedTuple):
    """Some rows of one product. A tile's rows lie `gap` apart, so that each is one long stream."""

    first_row: int
    rows: int
    height: int  # of a tile
    gap: int
    tile_sums: int
    sums: Singles  # [gap, tokens, height]
    scales: Singles
    bias: Singles


@inline
def _start(product: Any, task: Any) -> None:
    """Ask for everything that the task will first need at once, so that the waits overlap."""
    top, rows = product.codes + task.first_row * product.row_stride, task.rows
    prefetch(down(top, task.gap * product.row_stride, task.height - 1, ROWS), PREFETCH_BYTES)
    for i in range(0, rows, LANES):
        store(task.scales + i, load(product.scales + (task.first_row + i), rows - i))
        store(task.bias + i, load(product.bias + (task.first_row + i), rows - i))
    for i in range(0, task.gap * task.tile_sums, LANES):
        store(task.sums + i, fill(0.0, FLOAT32))


@inline
def _finish(product: Any, task: Any, out_stride: int) -> None:
    """Put a task's sums into the order of the rows, scale them, and store them."""
    first_row, rows, height, gap, tile_sums, sums, scales, bias = task
    line = stack(FLOAT32, MAX_TASK_ROWS)
    for token in range(product.tokens):
        source = down(sums + token * height, 1, height - 1, ROWS)
        target = down(line, gap, height - 1, ROWS)
        for row in range(gap):
            store(target + row, load(source + row * tile_sums, None, 1))
        out = product.out + (token * out_stride + first_row)
        for i in range(0, rows, LANES):
            store(out + i, multiply_add(load(line + i), load(scales + i), load(bias + i)), rows - i)


@specialised
def matmul_kernel(packing: Packing) -> Any:
    wide, medium = _tile(packing, WIDE_ROWS, WIDE), _tile(packing, WIDE_ROWS, MEDIUM)
    pair, single = _tile(packing, ROWS, 2), _tile(packing, ROWS, 1)
    block_bytes, step = packing.block_bytes, packing.step

    def matmul(job: MatmulJob, number: int) -> None:
        product = job.products[number // job.tasks_per_product]
        first_row = number % job.tasks_per_product * job.task_size
        rows = min(job.rows - first_row, job.task_size)
        height = ROWS if product.tokens <= 2 else WIDE_ROWS
        gap = (rows + height - 1) // height
        passes = (product.tokens + WIDE - 1) // WIDE
        tile_sums = height * (1 if product.tokens == 1 else passes * WIDE)
        sums = stack(FLOAT32, SUMS)
        scales, bias = stack(FLOAT32, MAX_TASK_ROWS), stack(FLOAT32, MAX_TASK_ROWS)
        task = _Task(first_row, rows, height, gap, tile_sums, sums, scales, bias)
        _start(product, task)

        # One pass over a tile's weights prefetches just ahead of itself. Several passes fetch the
        # next tile's between them, so that memory and arithmetic overlap.
        distance = PREFETCH_BYTES if passes == 1 else product.row_stride
        pace = (step + passes - 1) // passes

        # Take as many channels at a time as keeps the tokens' activations in the cache.
        span = max(ACTIVATION_CACHE_BYTES // (product.tokens * block_bytes), 1) * BLOCK
        for start in range(0, job.channels, span):
            stop = min(start + span, job.channels)
            share = (stop - start) // passes
            for row in range(gap):
                top = product.codes + (first_row + row) * product.row_stride
                last_row = height if rows == height * gap else (rows - 1 - row) // gap
                for index in range(passes):
                    token = index * WIDE
                    at = _Place(
                        top,
                        gap * product.row_stride,
                        last_row,
                        job.inputs,
                        product.inputs + token,
                        product.tokens - 1 - token,
                        start,
                        stop,
                        sums + (row * tile_sums + token * height),
                        start + distance + index * share,
                        pace,
                    )
                    if at.last_token >= MEDIUM:
                        wide(at)
                    elif at.last_token >= 2 or height < ROWS:
                        medium(at)
                    elif at.last_token == 1:
                        pair(at)
                    else:
                        single(at)
        _finish(product, task, job.out_stride)

    return matmul
