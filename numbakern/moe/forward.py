"""An MoE layer's forward pass, as one program. For each chunk of tokens its phases are:

logits -> choose -> sort, pack x -> W1, W3 -> activate -> pack -> W2 -> weighted sum

The first two are left out when the caller brings the routes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quantized.kernels.products import MAX_TOKENS
from ..quantized.phases import Rounding
from ..runtime.prepared import Prepared
from ..runtime.program import Program
from ..runtime.scratch import chunks
from ..runtime.tensors import FLOAT_DTYPES, contiguous, typed
from .activations import check_activation
from .adapters import FACTORS, Adapters, Terms, addresses
from .experts import Projections, bad_index, checked
from .phases import Call, add_experts, add_sorting
from .routing import Router, add_routing, check_router


class Options(NamedTuple):
    activation: str
    limit: float | None
    int8: bool
    out_dtype: torch.dtype
    formats: str  # of W1, W2 and W3


def _bytes_per_token(w: Projections, chosen: int, rounding: Rounding, terms: Terms) -> int:
    experts, inner, dim = w.shape
    hidden = rounding.form(w.w2.format).row_bytes(inner)
    packed = sum(form.row_bytes(dim) for form in {rounding.form(first.format) for first in w.first})
    return packed + 4 * experts + chosen * (32 + hidden + 4 * (max(2 * inner, dim) + terms.rank))


@Prepared
def forward(inputs: Any, tensors: Any, routing: Any, *options: Any) -> Callable[..., Tensor]:
    """`inputs` are x, its indices and weights, and any `Adapters`' factors, and `tensors` are the
    experts', flattened.

    With `routing`, (chosen, renormalize), the only input is x, and `tensors` start with the gate's.
    """
    x, how, program = inputs[0], Options(*options), Program()
    router = routing and Router(*tensors[:2], *routing)
    indices, weights = check_router(x, router) if router else inputs[1:3]
    w = checked(x, indices, weights, tensors[2:] if router else tensors, how.formats)
    (experts, inner, dim), chosen, shape = w.shape, indices.shape[-1], tuple(x.shape)
    (adapters := Adapters.of(inputs[3:])).check(w)
    check_activation(how.activation, how.limit)
    if how.out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype is {how.out_dtype}; use one of {FLOAT_DTYPES}")
    if router and len(router.gate) > experts:
        raise IndexError(
            f"gate chooses among {len(router.gate)} experts, but the layer has {experts}"
        )

    y_at, x_at, indices_at, weights_at = program.arguments(4)
    terms = Terms.of(adapters, w, program.arguments(FACTORS))
    all_x, all_y, count = typed(x_at, x.dtype), typed(y_at, how.out_dtype), x.numel() // dim
    rounding, enough = Rounding(x.itemsize, how.int8), MAX_TOKENS * experts // chosen + 1
    for first, tokens in chunks(count, _bytes_per_token(w, chosen, rounding, terms), enough):
        with program.temporaries():
            part = all_x.after(first * dim)
            if router:
                picks, shares = (program.room(size * tokens * chosen) for size in (8, 4))
                add_routing(program, router, part, tokens, picks, shares)
            else:
                picks = indices_at + 8 * first * chosen
                shares = weights_at + weights.itemsize * first * chosen
            chunk = add_sorting(program, picks, first, tokens, chosen, experts)
            y = all_y.after(first * dim)
            call = Call(
                part, typed(shares, weights.dtype), y, rounding, how.activation, how.limit, terms
            )
            add_experts(program, w, chunk, call)
    launch = program.finish(count * chosen * 3 * inner * dim)
    is_adapted = any(adapters)
    is_ready = indices.dtype is torch.int64 and all(contiguous(t) is t for t in inputs[:3])

    def run(*inputs: Tensor) -> Tensor:
        inputs, factors = inputs[:3], addresses(inputs[3:]) if is_adapted else ()
        if not is_ready:
            inputs = tuple(contiguous(t if t.is_floating_point() else t.long()) for t in inputs)
        y = inputs[0].new_empty(*shape, dtype=how.out_dtype)
        if bad := launch(y.data_ptr(), *map(Tensor.data_ptr, inputs), *factors):
            raise bad_index(inputs[1], bad - 1, experts)
        return y

    return run
