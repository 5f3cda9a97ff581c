"""`moe_feed_forward`: int8 arrays as the weights of the layer's own loops, and `quantize`."""

from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import carray, njit
from numba.extending import overload, register_jitable

from ..codegen import (
    CACHE_LINE,
    FLOAT32,
    Table,
    address_of,
    calls_threaded,
    elements,
    linked,
    pointer,
    put,
    records_in,
    table,
    void,
)
from ..codegen.formats import DYNAMIC_FORMATS
from ..codegen.records import words_in
from ..moe import loops
from ..moe.activations import ACTIVATIONS
from ..moe.kernels.activate import activate_kernel
from ..moe.kernels.combine import combine_kernel
from ..moe.kernels.router import choose_kernel, logits_kernel
from ..moe.kernels.sorting import sort_kernel
from ..moe.planning import lay_out, task_experts
from ..moe.tasks import Layer, Routing
from ..quantized import weights
from ..quantized.kernels.packing import BLOCK, FLOATS, pack_kernel, packed_row_bytes
from ..quantized.kernels.products import Layout, Place, Reading, Weights, most_batches
from ..quantized.kernels.rowwise import MAX_TASK_ROWS, rowwise_kernel
from ..quantized.planning import MIN_TASK_ROWS, task_rows
from ..runtime.scratch import BUDGET_BYTES, bytes_of
from ..runtime.threads import team_size
from .addresses import by_dtype
from .checks import check_moe

Array = np.ndarray
_SINGLES = DYNAMIC_FORMATS.index(FLOAT32)
_READING_WORDS, _PLACE_WORDS, _LAYER_WORDS = map(words_in, (Reading, Place, Layer))


class _Kernels(NamedTuple):
    choose: int
    sort: int
    pack: int
    multiply: int
    activate: int
    combine: int


@cache
def _compile() -> Table:
    kernels = _Kernels(
        choose=choose_kernel.address,
        sort=sort_kernel.address,
        pack=pack_kernel(FLOATS).address,
        multiply=rowwise_kernel(FLOATS).address,
        activate=activate_kernel(ACTIVATIONS["silu"]).address,
        combine=combine_kernel.address,
    )
    return table(kernels)


_kernels = linked("int8_layer", lambda: _compile().ctypes.data)
_score_for = by_dtype("score", partial(logits_kernel, FLOAT32))


@register_jitable(fastmath=False)
def _copy(source: Array, dtype: Any) -> Array:
    copy = np.empty(source.shape, dtype)
    for row in range(source.shape[0]):
        for column in range(source.shape[1]):
            copy[row, column] = source[row, column]
    return copy


def _as(array: Array, dtype: Any) -> Any:
    """In compiled code only: a matrix itself, if it has this dtype, and otherwise a copy."""


@overload(_as, strict=False)
def _choose_as(array, dtype):  # type: ignore[no-untyped-def]
    if array.dtype == dtype.dtype:
        return lambda array, dtype: array
    return lambda array, dtype: _copy(array, dtype)


@register_jitable
def _bytes_at(address: int, size: int) -> Array:
    return carray(void(address), size, np.int8)


@register_jitable
def _weights(codes: Array, scales: Array, kernels: _Kernels, batches: int) -> Weights:
    (experts, rows, channels), strides = codes.shape, codes.strides
    size = task_rows(MAX_TASK_ROWS, MIN_TASK_ROWS, batches * rows, team_size())
    plan = np.empty(_READING_WORDS + experts * _PLACE_WORDS, np.int64)
    reading = Reading(
        layout=Layout(rows, channels, row_stride=strides[1], scales_stride=1),
        matrices=experts,
        scales_format=_SINGLES,
        bias_format=0,
        pack=kernels.pack,
        packed_bytes=packed_row_bytes(channels, 4),
        pack_channels=BLOCK,
        pack_tasks=-(-channels // BLOCK),
        multiply=kernels.multiply,
        task_rows=size,
        batch_tasks=-(-rows // size),
        transposed=0,
    )
    put(records_in(plan, Reading), reading)
    places = records_in(plan[_READING_WORDS:], Place)
    for e in range(experts):
        put(places + e, Place(e * strides[0], e * scales.strides[0], 0))
    first, numbers = address_of(elements(codes)), address_of(elements(scales))
    return _bytes_at(first, codes.size), _bytes_at(numbers, 4 * scales.size), _bytes_at(0, 0), plan


@register_jitable
def _gate(gate: Array, tokens: int) -> Weights:
    (experts, dim), plan = gate.shape, np.zeros(_READING_WORDS + _PLACE_WORDS, np.int64)
    size = task_experts(experts, tokens, team_size())
    reading = Reading(
        layout=Layout(experts, dim, row_stride=gate.itemsize * dim, scales_stride=1),
        matrices=1,
        scales_format=0,
        bias_format=0,
        pack=0,
        packed_bytes=0,
        pack_channels=0,
        pack_tasks=0,
        multiply=_score_for(gate),
        task_rows=size,
        batch_tasks=-(-experts // size),
        transposed=0,
    )
    put(records_in(plan, Reading), reading)
    codes = _bytes_at(address_of(elements(gate)), gate.itemsize * gate.size)
    return codes, _bytes_at(0, 0), _bytes_at(0, 0), plan


@register_jitable
def _run(x: Array, gate: Array, w1: Any, w2: Any, w3: Any, chosen: int, y: Array) -> None:
    """w1, w2 and w3 are each codes and scales. The caller keeps them alive, as no view does."""
    (experts, inner, dim), kernels = w1[0].shape, pointer(_kernels(), _Kernels)[0]
    per_token = 5 * (experts + dim + chosen * (3 * inner + dim + 64))
    tokens = max(min(BUDGET_BYTES // per_token, len(x)), 1)
    arena, plan = np.full(2, CACHE_LINE), np.empty(_LAYER_WORDS, np.int64)
    packed = packed_row_bytes(dim, 4), packed_row_bytes(inner, 4), 0
    layer = Layer(
        routing=Routing(experts, chosen, True, kernels.choose),
        experts=experts,
        inner=inner,
        dim=dim,
        is_gated=True,
        packs_twice=False,
        keeps_hidden=False,
        limit=np.inf,
        sort=kernels.sort,
        activate=kernels.activate,
        combine=kernels.combine,
        room=lay_out(arena, tokens, chosen, experts, max(2 * inner, dim), packed),
    )
    put(records_in(plan, Layer), layer)
    memory = np.empty(bytes_of(arena) + CACHE_LINE, np.int8)
    scratch = memory[-address_of(elements(memory)) % CACHE_LINE :]
    batches = most_batches(tokens * chosen, experts)
    scores, up = _gate(gate, tokens), _weights(w3[0], w3[1], kernels, batches)
    gated, down = _weights(w1[0], w1[1], kernels, batches), _weights(w2[0], w2[1], kernels, batches)
    none = np.empty(0, np.int64)
    routes = none, np.empty(0, np.float32)
    for first in range(0, len(x), tokens):
        part, out = x[first : first + tokens], y[first : first + tokens]
        loops.moe_feed_forward(part, scores, gated, down, up, routes, none, plan, scratch, out)


@calls_threaded
@njit(parallel=True, fastmath=True, nogil=True)
def moe_feed_forward(
    x: Array,  # [T, D]
    gate: Array,  # [E, D]
    w1: Array,  # int8 [E, I, D]
    w2: Array,  # int8 [E, D, I]
    w3: Array,  # int8 [E, I, D]
    scales1: Array,  # [E, I]
    scales2: Array,  # [E, D]
    scales3: Array,  # [E, I]
    top_k: int,
) -> Array:
    """For each token, the sum over its `top_k` experts of p * W2 @ (silu(W1 @ x) * (W3 @ x)).

    p is the softmax of their logits, `gate @ x`. Floats are float32 or float64; the maths is in
    float32, and the result [T, D] has the dtype of `x`. Weights are read where they lie, and may be
    read-only or memory-mapped. A wrong dtype, shape or layout raises TypeError or ValueError.

    >>> (w, scales), x = quantize(np.ones((4, 8, 8))), np.ones((1, 8))
    >>> moe_feed_forward(x, np.ones((4, 8)), w, w, w, scales, scales, scales, 2).shape
    (1, 8)
    """
    check_moe(x, gate, w1, w2, w3, scales1, scales2, scales3, top_k)
    y, single = np.empty(x.shape, np.float32), np.float32
    stacks = (w1, _as(scales1, single)), (w2, _as(scales2, single)), (w3, _as(scales3, single))
    _run(_copy(x, single), gate, stacks[0], stacks[1], stacks[2], np.int64(top_k), y)
    return _as(y, x.dtype)


def quantize(weight: Array) -> tuple[Array, Array]:
    """int8 codes [..., N, K] and float32 scales [..., N] of float weights, a few rows at a time."""
    if not isinstance(weight, np.ndarray) or weight.dtype.kind != "f" or weight.ndim < 2:
        raise TypeError("weight must be a float array of two or more dimensions")
    if not weight.size:
        raise ValueError(f"weight has shape {list(weight.shape)}; every size must be at least 1")
    codes, scales = np.empty(weight.shape, np.int8), np.empty(weight.shape[:-1], np.float32)
    step = max(weights.QUANTISE_ELEMENTS // weight.shape[-1], 1)
    for matrix in np.ndindex(weight.shape[:-2]):
        for start in range(0, weight.shape[-2], step):
            rows = (*matrix, slice(start, start + step))
            part = torch.from_numpy(np.array(weight[rows], np.float32, order="C"))
            codes[rows], scales[rows] = (result.numpy() for result in weights.quantize(part))
    return codes, scales
