"""Packed activations times row-major int8 weights, read where they lie.

    for t in tokens:
        for n in rows:
            out[t, n] = scales[n] * sum(codes[n, k] * x[t, k] for k in channels) + bias[n]

This file is the blocking: which tile of `tile.py` runs where, and what is fetched meanwhile. One
kernel serves every token count, and gives a token the same bits in any company.
"""

from collections.abc import Callable
from typing import NamedTuple

from ...codegen import (
    FLOAT32,
    LANES,
    TARGET,
    Bytes,
    Integers,
    Singles,
    Task,
    across,
    down,
    fill,
    inline,
    load,
    multiply_add,
    pointer,
    prefetch,
    specialised,
    stack,
    store,
)
from .packing import BLOCK, HEADER, Packing
from .products import MAX_TOKENS, Product, as_task
from .tile import micro_kernel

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


def _tile(packing: Packing, height: int, width: int) -> Callable[[_Place], None]:
    format, step, block_bytes = packing.format, packing.step, packing.block_bytes
    add_block = micro_kernel(packing, height, width)

    @inline
    def tile(at: _Place) -> None:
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
def _start(product: Product, task: _Task) -> None:
    """Ask for everything that the task will first need at once, so that the waits overlap."""
    top, rows = product.matrix.codes + task.first_row * product.layout.row_stride, task.rows
    prefetch(down(top, task.gap * product.layout.row_stride, task.height - 1, ROWS), PREFETCH_BYTES)
    for i in range(0, rows, LANES):
        store(task.scales + i, load(product.matrix.scales + (task.first_row + i), rows - i))
        store(task.bias + i, load(product.matrix.bias + (task.first_row + i), rows - i))
    for i in range(0, task.gap * task.tile_sums, LANES):
        store(task.sums + i, fill(0.0, FLOAT32))


@inline
def _finish(product: Product, task: _Task) -> None:
    """Put a task's sums into the order of the rows, scale them, and store them."""
    first_row, rows, height, gap, tile_sums, sums, scales, bias = task
    line = stack(FLOAT32, MAX_TASK_ROWS)
    for token in range(product.tokens):
        source = down(sums + token * height, 1, height - 1, ROWS)
        target = down(line, gap, height - 1, ROWS)
        for row in range(gap):
            store(target + row, load(source + row * tile_sums, None, 1))
        out = product.out + (token * product.out_stride + first_row)
        for i in range(0, rows, LANES):
            store(out + i, multiply_add(load(line + i), load(scales + i), load(bias + i)), rows - i)


@specialised
def rowwise_kernel(packing: Packing) -> Task:
    wide, medium = _tile(packing, WIDE_ROWS, WIDE), _tile(packing, WIDE_ROWS, MEDIUM)
    pair, single = _tile(packing, ROWS, 2), _tile(packing, ROWS, 1)
    block_bytes, step = packing.block_bytes, packing.step

    @inline
    def multiply(product: Product) -> None:
        first_row, rows = product.first, min(product.layout.rows - product.first, product.size)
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
        distance = PREFETCH_BYTES if passes == 1 else product.layout.row_stride
        pace = (step + passes - 1) // passes

        # Take as many channels at a time as keeps the tokens' activations in the cache.
        span = max(ACTIVATION_CACHE_BYTES // (product.tokens * block_bytes), 1) * BLOCK
        for start in range(0, product.layout.channels, span):
            stop = min(start + span, product.layout.channels)
            share = (stop - start) // passes
            for row in range(gap):
                top = product.matrix.codes + (first_row + row) * product.layout.row_stride
                last_row = height if rows == height * gap else (rows - 1 - row) // gap
                for index in range(passes):
                    token = index * WIDE
                    at = _Place(
                        top=top,
                        row_distance=gap * product.layout.row_stride,
                        last_row=last_row,
                        inputs=product.inputs,
                        offsets=product.offsets + token,
                        last_token=product.tokens - 1 - token,
                        start=start,
                        stop=stop,
                        sums=sums + (row * tile_sums + token * height),
                        lead=start + distance + index * share,
                        pace=pace,
                    )
                    if at.last_token >= MEDIUM:
                        wide(at)
                    elif at.last_token >= 2 or height < ROWS:
                        medium(at)
                    elif at.last_token == 1:
                        pair(at)
                    else:
                        single(at)
        _finish(product, task)

    return as_task(multiply)
