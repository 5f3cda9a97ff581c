"""The experts' backward pass: check, plan, and call `moe_backward` on each chunk of tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..codegen import Table, table
from ..quantized.kernels.low_rank import outer_kernel
from ..quantized.kernels.products import most_batches
from ..quantized.kernels.transposed import padded
from ..quantized.low_rank import Term
from ..quantized.planning import NO_WEIGHTS, Rounding, for_products, for_transposed
from ..runtime.prepared import Prepared
from ..runtime.scratch import Arena, borrow, bytes_of, chunks, give_back, new_arena, take
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous
from ..runtime.views import NO_INTEGERS, rows_of
from .activations import ACTIVATIONS, check_activation
from .adapters import FACTORS, Adapters, Terms
from .backward_loops import Backward, Trained, moe_backward
from .experts import bad_index, check_indices, checked
from .kernels.activate import activate_back_kernel, bias_back_kernel
from .planning import lay_out, layer_of, packed_bytes
from .routing import routes_in
from .tasks import Routing


def _trained(factors: Sequence[Any], is_gated: bool, arena: Arena, slots: int) -> Table:
    """`factors` are those of `Adapters`, and then their gradients."""
    terms, grads = (
        Terms.of(Adapters.of(part), is_gated) for part in (factors[:FACTORS], factors[FACTORS:])
    )
    if not terms.rank:
        return NO_INTEGERS
    terms = terms.planned(arena, slots)
    terms = terms._replace(w2=terms.w2._replace(widen=0))  # its result is not needed again
    return table(
        *(
            Trained(
                term, Term(term.b, term.a).planned(arena, slots), *grad[:2], outer_kernel.address
            )
            for term, grad in zip(terms, grads, strict=True)
        )
    )


@Prepared
def _chunk(
    inputs: Any, tensors: Any, activation: str, limit: float, formats: str
) -> Callable[..., Any]:
    """For contiguous [T, ...] inputs: the gradient and weights in float32, the indices in int64.

    Any factors follow, and then their gradients, which are added to.
    """
    (_, x, indices, weights), arena = inputs[:4], new_arena()
    w, rounding = checked(x, indices, weights, tensors, formats), Rounding(x.itemsize, int8=False)
    (experts, inner, dim), (tokens, chosen) = w.shape, indices.shape
    slots, (first, _, third) = tokens * chosen, packed_bytes(w, rounding)
    gated = for_products(w.first, rounding, tokens, most_batches(slots, experts), backward=True)
    (w1, w3, *_), w2, is_gated = (*gated, NO_WEIGHTS), for_transposed(w.w2), bool(w.w3)
    room = lay_out(arena, tokens, chosen, experts, 2 * inner, (first, 0, third))
    slope = activate_back_kernel(ACTIVATIONS[activation])
    backward = Backward(
        layer=layer_of(w, Routing(experts, chosen, False, 0), slope, limit, room),
        bias_back=0 if w.w2.bias is None else bias_back_kernel.address,
        sums=take(arena, 4 * slots * padded(max(inner, dim))),
        hidden_stride=padded(inner),
        x_stride=padded(dim),
    )
    plan, before_terms = table(backward), tuple(arena)

    def run(grad: Tensor, x: Tensor, *others: Tensor) -> tuple[Tensor, Tensor]:
        x_grad, p_grad = x.new_empty(tokens, dim), grad.new_empty(tokens, chosen)
        routes, arena = routes_in(others[0], others[1], 0, tokens), [*before_terms]
        trained = _trained(others[2:], is_gated, arena, slots)
        scratch = borrow(bytes_of(arena))
        grads, xs, x_grads = (rows_of(t, 0, tokens, dim) for t in (grad, x, x_grad))
        p_grads = rows_of(p_grad, 0, tokens, chosen)
        if bad := moe_backward(
            grads, xs, w1, w2, w3, routes, trained, plan, scratch, x_grads, p_grads
        ):
            raise bad_index(others[0], bad - 1, experts)
        give_back(scratch)
        return x_grad, p_grad

    return run


def backward(
    grad: Tensor,
    inputs: tuple[Any, ...],
    tensors: tuple[Any, ...],
    activation: str,
    limit: float | None,
    formats: str,
) -> tuple[Tensor, ...]:
    """The gradients of x, of the routing weights, and of those factors that `inputs` has."""
    (x, indices, weights, *factors), limit = inputs, check_activation(activation, limit)
    w = checked(x, indices, weights, tensors, formats)
    Adapters.of(factors).check(w)
    (experts, inner, dim), chosen = w.shape, indices.shape[-1]
    check("grad", grad, FLOAT_DTYPES)
    if grad.shape != x.shape:
        raise ValueError(f"grad has shape {list(grad.shape)}, but x has {list(x.shape)}")
    check_indices(indices, experts)

    results = x.new_empty(x.shape), weights.new_empty(weights.shape)
    rows = [t.reshape(-1, t.shape[-1]) for t in (grad, x, indices, weights, *results)]
    factor_grads = [None if t is None else t.new_zeros(t.shape) for t in factors]
    dtypes = torch.float32, x.dtype, torch.int64, torch.float32
    ranks = sum(t.shape[1] for t in factors if t is not None)
    per_token = 4 * (chosen * (2 * (inner + ranks) + padded(max(inner, dim)) + 8) + 6 * padded(dim))
    for first, size in chunks(x.numel() // dim, per_token):
        parts = [t[first : first + size] for t in rows]
        ready = tuple(contiguous(t.to(dtype)) for t, dtype in zip(parts, dtypes, strict=False))
        found = _chunk((*ready, *factors, *factor_grads), tensors, activation, limit, formats)
        for target, values in zip(parts[-2:], found, strict=True):
            target.copy_(values)
    return *results, *(t for t in factor_grads if t is not None)
