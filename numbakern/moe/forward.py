"""An MoE layer's forward pass: check, plan, and call `moe_feed_forward` on each chunk of tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..codegen import table
from ..quantized.kernels.products import MAX_TOKENS
from ..quantized.planning import Rounding
from ..runtime.prepared import Prepared
from ..runtime.scratch import borrow, bytes_of, chunks, give_back, new_arena
from ..runtime.tensors import FLOAT_DTYPES, contiguous
from ..runtime.views import NO_INTEGERS, rows_of
from .activations import check_activation
from .adapters import Adapters, Terms
from .experts import Projections, bad_index, checked
from .loops import moe_feed_forward
from .planning import NO_ROUTES, Maths, floats_in_a_slot, packed_bytes, plan_call
from .routing import Router, check_router, routes_in


class Options(NamedTuple):
    activation: str
    limit: float | None
    int8: bool
    out_dtype: torch.dtype
    formats: str  # of W1, W2 and W3


def _chunks(
    tokens: int, w: Projections, chosen: int, rounding: Rounding, terms: Terms
) -> list[tuple[int, int]]:
    (first, hidden, third), experts = packed_bytes(w, rounding), w.shape[0]
    slot = 32 + hidden + 4 * (floats_in_a_slot(w, bool(terms.w2.a.rank)) + terms.rank)
    enough = MAX_TOKENS * experts // chosen + 1
    return chunks(tokens, first + third + 4 * experts + chosen * slot, enough)


@Prepared
def forward(inputs: Any, tensors: Any, routing: Any, *options: Any) -> Callable[..., Tensor]:
    """`inputs` are x, its indices and weights, and any `Adapters`' factors, and `tensors` are the
    experts', flattened.

    With `routing`, (chosen, renormalize), the only input is x, and `tensors` start with the gate's.
    """
    x, how = inputs[0], Options(*options)
    router = routing and Router(*tensors[:2], *routing)
    indices, weights = check_router(x, router) if router else inputs[1:3]
    w = checked(x, indices, weights, tensors[2:] if router else tensors, how.formats)
    (experts, _, dim), chosen, shape = w.shape, indices.shape[-1], tuple(x.shape)
    (adapters := Adapters.of(inputs[3:])).check(w)
    check_activation(how.activation, how.limit)
    if how.out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype is {how.out_dtype}; use one of {FLOAT_DTYPES}")
    if router and len(router.gate) > experts:
        raise IndexError(
            f"gate chooses among {len(router.gate)} experts, but the layer has {experts}"
        )

    maths, is_gated = Maths(Rounding(x.itemsize, how.int8), how.activation, how.limit), bool(w.w3)
    terms, arena = Terms.of(adapters, is_gated), new_arena()
    parts = _chunks(x.numel() // dim, w, chosen, maths.rounding, terms)
    most = parts[0][1] if parts else 1
    gate, w1, w2, w3, layer = plan_call(
        arena, w, router and router.as_gate(), x.dtype, most, chosen, maths, bool(adapters.last)
    )
    plan, before_terms, is_adapted = table(layer), tuple(arena), any(adapters)
    terms.planned(arena, most * chosen)
    scratch_bytes, is_ready, out_dtype = bytes_of(arena), contiguous(x) is x, how.out_dtype

    def run(x: Tensor, *others: Tensor) -> Tensor:
        x, y = x if is_ready else contiguous(x), x.new_empty(*shape, dtype=out_dtype)
        routes, terms, scratch = NO_ROUTES, NO_INTEGERS, borrow(scratch_bytes)
        if others:
            given = contiguous(others[0].long()), contiguous(others[1].float())
        if is_adapted:  # whose factors may have moved
            moved = Terms.of(Adapters.of(others[2:]), is_gated)
            terms = table(*moved.planned([*before_terms], most * chosen))
        for first, size in parts:
            if others:
                routes = routes_in(*given, first, size)
            tokens, out = rows_of(x, first, size, dim), rows_of(y, first, size, dim)
            if bad := moe_feed_forward(tokens, gate, w1, w2, w3, routes, terms, plan, scratch, out):
                raise bad_index(given[0], first * chosen + bad - 1, experts)
        give_back(scratch)
        return y

    return run
