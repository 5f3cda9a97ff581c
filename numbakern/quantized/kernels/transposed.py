"""Gradients times the transpose of weights in any format, read where they lie.

    for t in tokens:
        for k in channels:
            out[t, k] += sum(grad[t, n] * weights[n, k] for n in rows)

Lanes run along k, and each gradient is broadcast. A small panel of weights is decoded to float32
once for all the tokens. Gradients are never rounded.
"""

from ...codegen import (
    FLOAT32,
    INT8,
    LANES,
    TARGET,
    Pointer,
    Task,
    across,
    broadcast,
    down,
    fill,
    grid,
    inline,
    load,
    multiply_add,
    outline,
    pointer,
    prefetch,
    specialised,
    stack,
    store,
)
from ..formats import WeightFormat
from .products import Product, as_task
from .spans import MAX_SPAN_BYTES, SPAN, span_bytes, span_finder, weights_reader

# A tile is VECTORS x TOKENS sums, with registers left for VECTORS weights and a gradient.
VECTORS = 4 if TARGET.registers == 32 else 2
TOKENS = 6
TILE_CHANNELS = VECTORS * LANES  # a row of `out` is padded to a multiple of this
PANEL_ROWS = 64
PANEL_STRIDE = SPAN + 16  # one cache line more, or a tile's rows would share a few cache sets
PANEL = PANEL_ROWS * PANEL_STRIDE


def padded(channels: int) -> int:
    """The stride of the results."""
    return -(-channels // TILE_CHANNELS) * TILE_CHANNELS


@outline
def _add_tile(weights: Pointer, grads: Pointer, rows: int, out: Pointer) -> None:
    sums = load(out)
    for n in range(rows):
        sums = multiply_add(load(weights + n * PANEL_STRIDE), broadcast(grads + n), sums)
    store(out, sums)


@specialised
def transposed_kernel(format: WeightFormat) -> Task:
    """A task is one span. `inputs` and `out` are float32."""
    span_at, weights_of, size = span_finder(format), weights_reader(format), span_bytes(format)

    @inline
    def multiply(product: Product) -> None:
        panel, spare = stack(FLOAT32, PANEL), stack(INT8, MAX_SPAN_BYTES)
        channels, stride = min(product.layout.channels - product.first, SPAN), product.out_stride
        out = pointer(product.out, FLOAT32) + product.first
        for token in range(0 if product.adds else product.tokens):
            for k in range(0, channels, TILE_CHANNELS):
                store(out + (token * stride + k), fill(0.0, FLOAT32, TILE_CHANNELS))
        for first_row in range(0, product.layout.rows, PANEL_ROWS):
            rows = min(product.layout.rows - first_row, PANEL_ROWS)
            for n in range(rows):
                span = span_at(product.matrix, product.layout, first_row + n, product.first, spare)
                prefetch(span.codes + PANEL_ROWS * product.layout.row_stride, size)
                store(panel + n * PANEL_STRIDE, weights_of(span))
            for k in range(0, channels, TILE_CHANNELS):
                weights = down(panel + k, LANES, VECTORS, VECTORS)
                for token in range(0, product.tokens, TOKENS):
                    last = product.tokens - 1 - token
                    grads = across(product.inputs, product.offsets + token, last, TOKENS)
                    tops = across(out + (token * stride + k), stride, last, TOKENS)
                    tile = grid(tops, LANES, VECTORS)
                    _add_tile(weights, pointer(grads, FLOAT32) + first_row, rows, tile)

    return as_task(multiply)
