"""The steps of `arrays.moe_feed_forward`: each hands some arrays to a kernel of the layer."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload, register_jitable

from ..codegen import (
    ABSENT,
    CACHE_LINE,
    INT64,
    address_of,
    elements,
    inline,
    outline,
    pointer,
    stack,
)
from ..quantized.kernels.packing import BLOCK, FLOATS, HEADER, PackJob, packer
from ..quantized.kernels.products import (
    MAX_TOKENS,
    Batch,
    Layout,
    Matrix,
    Product,
    Slots,
    most_batches,
)
from ..quantized.kernels.rowwise import MAX_TASK_ROWS, multiplier
from ..runtime import array_types
from ..runtime.scratch import BUDGET_BYTES
from .activations import ACTIVATIONS
from .kernels.activate import ActivateJob, activator
from .kernels.combine import CombineJob, combine
from .kernels.router import EXPERTS, TOKENS, ChooseJob, LogitsJob, choose, logits_task
from .kernels.sorting import SortJob, sort_choices

Array = np.ndarray
_signed: Any = np.int64  # prange counts in unsigned integers, whose sums with ours are floats
_pack_block, _multiply, _swiglu = packer(FLOATS), multiplier(FLOATS), activator(ACTIVATIONS["silu"])
_BATCH_WORDS = len(Batch._fields)
serial = register_jitable(fastmath=False)  # and outside the caller's automatic parallelism


def check(*arguments: Any) -> None:
    """In compiled code only."""


@overload(check, strict=False)
def _check(x, gate, w1, w2, w3, scales1, scales2, scales3, top_k):  # type: ignore[no-untyped-def]
    floats = {"x": x, "gate": gate, "scales1": scales1, "scales2": scales2, "scales3": scales3}
    for name, kind in floats.items():
        array_types.check_array(name, kind, array_types.FLOATS, dims=2)
    for name, kind in {"w1": w1, "w2": w2, "w3": w3}.items():
        array_types.check_array(name, kind, [types.int8], dims=3)
    array_types.check_number("top_k", top_k, is_whole=True)

    def check_values(x, gate, w1, w2, w3, scales1, scales2, scales3, top_k):  # type: ignore[no-untyped-def]
        experts, inner, dim = w1.shape
        if w1.size == 0:
            raise ValueError("w1 must be [experts, inner, dim], each at least 1")
        if w3.shape != w1.shape or w2.shape != (experts, dim, inner):
            raise ValueError(
                "w1 and w3 must be [experts, inner, dim], and w2 [experts, dim, inner]"
            )
        if scales1.shape != (experts, inner) or scales3.shape != (experts, inner):
            raise ValueError("scales1 and scales3 must be [experts, inner], to go with w1")
        if scales2.shape != (experts, dim):
            raise ValueError("scales2 must be [experts, dim], to go with w2")
        if gate.shape != (experts, dim):
            raise ValueError("gate must be [experts, dim], to go with w1")
        if x.shape[1] != dim:
            raise ValueError("x must be [tokens, dim], to go with w1")
        if not 1 <= top_k <= experts:
            raise ValueError("top_k must be from 1 to the number of experts")
        if not (_has_rows(w1) and _has_rows(w2) and _has_rows(w3)):
            raise ValueError("w1, w2 and w3 are read in place, so each row must be contiguous")
        if not (_has_rows(scales1) and _has_rows(scales2) and _has_rows(scales3)):
            raise ValueError(
                "scales1, scales2 and scales3 are read in place, so each row must be contiguous"
            )
        if not gate.flags.c_contiguous:
            raise ValueError("gate is read in place; store np.ascontiguousarray(gate)")

    return check_values


@inline
def _has_rows(array: Array) -> bool:
    return array.shape[-1] == 1 or array.strides[-1] == array.itemsize


@inline
def chunk_tokens(experts: int, inner: int, dim: int, chosen: int) -> int:
    return max(BUDGET_BYTES // (5 * (experts + 2 * dim + chosen * (3 * inner + dim + 64))), 1)


@serial
def as_float32(x: Array) -> Array:
    copy = np.empty(x.shape, np.float32)
    for token in range(x.shape[0]):
        for k in range(x.shape[1]):
            copy[token, k] = x[token, k]
    return copy


@serial
def counting(count: int) -> Array:
    numbers = np.empty(count, np.int64)
    for i in range(count):
        numbers[i] = i
    return numbers


@inline
def logit_tasks(tokens: int, experts: int) -> int:
    return -(-tokens // TOKENS) * -(-experts // EXPERTS)


@outline
def logits(out: Array, x: Array, gate: Array, task: int) -> None:
    job = LogitsJob(
        x=0,
        gate=0,
        scales=pointer(0, ABSENT),
        bias=pointer(0, ABSENT),
        logits=elements(out),
        tokens=x.shape[0],
        experts=gate.shape[0],
        dim=x.shape[1],
        task_experts=EXPERTS,
    )
    logits_task(job, elements(x), elements(gate), _signed(task))


@serial
def route(logits: Array, chosen: int) -> tuple[Array, Array, Array, Array]:
    """The choices' weights and slots [T, A], each slot's token, and the batches."""
    (tokens, experts), top = logits.shape, np.int64(chosen)
    indices, weights = np.empty((tokens, top), np.int64), np.empty((tokens, top), np.float32)
    slot_of, token_of = np.empty((tokens, top), np.int64), np.empty(tokens * top, np.int64)
    batches = np.empty((most_batches(tokens * top, experts), _BATCH_WORDS), np.int64)
    starts = np.empty(experts + 1, np.int64)
    count = _route(logits, indices, weights, starts, slot_of, token_of, batches)
    return weights, slot_of, token_of, batches[:count]


@inline
def _route(
    logits: Array,
    indices: Array,
    weights: Array,
    starts: Array,
    slot_of: Array,
    token_of: Array,
    batches: Array,
) -> int:
    """Apart from `route`, which would free an array once it had last named it."""
    (tokens, experts), chosen, count = logits.shape, indices.shape[1], batches.shape[0]
    picking = ChooseJob(
        elements(logits), elements(indices), elements(weights), experts, chosen, True
    )
    for token in range(tokens):
        choose(picking, token)
    slots = Slots(
        batches=pointer(elements(batches), Batch), batch_count=count, tokens=elements(token_of)
    )
    sorting = SortJob(
        indices=elements(indices),
        first_choice=0,
        tokens=tokens,
        chosen=chosen,
        experts=experts,
        starts=elements(starts),
        slot_of=elements(slot_of),
        slots=slots,
    )
    sort_choices(sorting)
    while not slots.batches[count - 1].tokens:
        count -= 1
    return count


@serial
def room_to_pack(rows: int, channels: int) -> Array:
    """Rows that start on cache lines."""
    size = -(-channels // BLOCK) * HEADER + -(-4 * channels // CACHE_LINE) * CACHE_LINE
    room = np.empty(rows * size + CACHE_LINE, np.int8)
    start = -address_of(elements(room)) % CACHE_LINE
    return room[start : start + rows * size].reshape(rows, size)


@inline
def _pack(out: Array, values: Array, row: int) -> None:
    channels, blocks = values.shape[1], -(-values.shape[1] // BLOCK)
    job = PackJob(elements(values), channels, elements(out), out.shape[1], blocks)
    for task in range(row * blocks, (row + 1) * blocks):
        _pack_block(job, task)


@serial
def packed(x: Array) -> Array:
    out = room_to_pack(x.shape[0], x.shape[1])
    for token in range(x.shape[0]):
        _pack(out, x, token)
    return out


@outline
def pack_swiglu(out: Array, gated: Array, up: Array, slot: int) -> None:
    row, inner = _signed(slot), gated.shape[1]
    job = ActivateJob(gate=elements(gated), up=elements(up), size=gated.size, limit=np.inf)
    _swiglu(job, row * inner, (row + 1) * inner)
    _pack(out, gated, row)


@inline
def matmul_tasks(batches: Array, rows: int) -> int:
    return batches.shape[0] * -(-rows // MAX_TASK_ROWS)


@outline
def matmul(
    out: Array, codes: Array, scales: Array, x: Array, row_of: Array, batches: Array, task: int
) -> None:
    """For one batch and a stretch of its expert's rows: out[slot] = weights @ x[row_of[slot]]."""
    _, rows, channels = codes.shape
    number, part = divmod(_signed(task), -(-rows // MAX_TASK_ROWS))
    batch, offsets = pointer(elements(batches), Batch)[number], stack(INT64, MAX_TOKENS)
    for token in range(batch.tokens):
        offsets[token] = elements(row_of)[batch.first_slot + token] * x.shape[1]
    matrix = Matrix(
        codes=elements(codes) + batch.matrix * codes.strides[0],
        scales=elements(scales[batch.matrix]),
        bias=pointer(0, ABSENT),
    )
    product = Product(
        matrix=matrix,
        layout=Layout(rows=rows, channels=channels, row_stride=codes.strides[1], scales_stride=1),
        inputs=elements(x),
        offsets=offsets,
        tokens=batch.tokens,
        out=elements(out) + batch.first_slot * rows,
        out_stride=rows,
        first=part * MAX_TASK_ROWS,
        size=MAX_TASK_ROWS,
        adds=False,
    )
    _multiply(product)


@outline
def weighted_sum(
    y: Array, first: int, results: Array, p: Array, slot_of: Array, token: int
) -> None:
    dim = y.shape[1]
    job = CombineJob(
        results=elements(results),
        results_stride=dim,
        slot_of=elements(slot_of),
        weights=elements(p),
        out=elements(y) + first * dim,
        chosen=p.shape[1],
        dim=dim,
    )
    combine(job, _signed(token), 0, dim)
