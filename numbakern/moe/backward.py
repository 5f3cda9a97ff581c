"""The experts' backward pass. It recomputes the first projections, so nothing large is saved.

sort, pack x -> W1, W3 -> grad @ W2 -> the activation's slope -> @ W1 -> @ W3 -> sum

A low-rank term adds to its matrix's product in both directions, and its factors get gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..codegen import Late, Typed
from ..quantized.kernels.low_rank import Factor, Rows
from ..quantized.kernels.products import Slots
from ..quantized.low_rank import Term, add_narrowing, add_outer, add_widening, singles
from ..quantized.phases import Rounding, add_transposed, padded
from ..quantized.stored import describe
from ..runtime.prepared import Prepared
from ..runtime.program import Program
from ..runtime.scratch import chunks
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous, typed
from .activations import ACTIVATIONS, check_activation
from .adapters import FACTORS, Adapters, Terms, addresses
from .experts import bad_index, check_indices, checked
from .kernels.activate import ActivateBackJob, BiasBackJob, activate_back_kernel, bias_back_kernel
from .phases import Chunk, add_first_terms, add_gate_and_up, add_sorting, add_sum


class _LowRankPhases(NamedTuple):
    program: Program
    chunk: Chunk
    experts: int

    def pass_back(self, term: Term, slots: Slots, grads: Rows, sums: Rows) -> Late:
        """sums += grads @ b.T @ a. Returns `grads @ b.T`."""
        thin = add_narrowing(self.program, term.b, slots, self.chunk.size, grads, waits=False)
        add_widening(self.program, term.a, slots, thin, sums)
        return thin

    def gather(self, grad: Factor, slots: Slots, thin: Late, wide: Rows) -> None:
        add_outer(self.program, grad, slots, self.chunk.ends, self.experts, thin, wide)


@Prepared
def _chunk(
    inputs: Any, tensors: Any, activation: str, limit: float, formats: str
) -> Callable[..., Any]:
    """For contiguous [T, ...] inputs, with the gradient in float32 and the indices in int64.

    Any factors follow, and then their gradients, which are added to.
    """
    (_, x, indices, weights, *factors), program = inputs, Program()
    w = checked(x, indices, weights, tensors, formats)
    (experts, inner, dim), (tokens, chosen) = w.shape, indices.shape
    grad, x_at, indices_at, weights_at, x_grads, weight_grads = program.arguments(6)
    terms, term_grads = (
        Terms.of(Adapters.of(part), w, program.arguments(FACTORS))
        for part in (factors[:FACTORS], factors[FACTORS:])
    )

    chunk = add_sorting(program, indices_at, 0, tokens, chosen, experts)
    own_slots, low_rank = chunk.own_slots, _LowRankPhases(program, chunk, experts)
    tokens_at, room = typed(x_at, x.dtype), program.room(4 * chunk.size * 2 * inner)
    gate, up = add_gate_and_up(program, w, chunk, tokens_at, Rounding(x.itemsize, int8=False), room)
    thin_inputs = add_first_terms(program, terms, chunk, tokens_at, (gate, up))
    sums = program.room(4 * chunk.size * padded(max(inner, dim)))  # of the hidden values, then of x
    hidden, y_grads = singles(sums, padded(inner)), singles(grad, dim)
    add_transposed(program, w.w2, chunk.slots, grad, sums)
    if terms.w2:
        thin_grads = low_rank.pass_back(terms.w2, chunk.slots, y_grads, hidden)
    slopes = ActivateBackJob(
        gate=gate,
        up=up,
        grad=sums,
        grad_stride=padded(inner),
        slot_of=chunk.slot_of,
        weights=typed(weights_at, weights.dtype),
        weight_grads=weight_grads,
        inner=inner,
        limit=limit,
    )
    program.add(activate_back_kernel(ACTIVATIONS[activation]), slopes, chunk.size)
    if w.w2.bias is not None:
        biases = BiasBackJob(
            grad=grad,
            indices=indices_at,
            w2=describe(program, w.w2).each,
            weight_grads=weight_grads,
            experts=experts,
            chosen=chosen,
            dim=dim,
        )
        program.add(bias_back_kernel, biases, chunk.size)
    if terms.w2 and term_grads.w2:
        thin = add_narrowing(program, terms.w2.a, own_slots, chunk.size, hidden)
        low_rank.gather(term_grads.w2.a, own_slots, thin_grads, hidden)
        low_rank.gather(term_grads.w2.b, chunk.slots, thin, y_grads)
    first: Any = zip(w.first, (gate, up), terms[::2], term_grads[::2], thin_inputs, strict=False)
    for matrix, at, term, term_grad, thin in first:
        add_transposed(program, matrix, own_slots, at, sums, adds=at is up)
        if term:
            grads = singles(at, inner)
            thin_grads = low_rank.pass_back(term, own_slots, grads, singles(sums, padded(dim)))
            low_rank.gather(term_grad.a, chunk.slots, thin_grads, Rows(tokens_at, dim))
            low_rank.gather(term_grad.b, own_slots, thin, grads)
    add_sum(program, chunk, sums, padded(dim), Typed(), typed(x_grads, x.dtype), dim)
    launch = program.finish(chunk.size * 5 * inner * dim)

    def run(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        results = inputs[1].new_empty(tokens, dim), inputs[0].new_empty(tokens, chosen)
        if bad := launch(*map(Tensor.data_ptr, (*inputs[:4], *results)), *addresses(inputs[4:])):
            raise bad_index(inputs[2], bad - 1, experts)
        return results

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
    dtypes = torch.float32, x.dtype, torch.int64, weights.dtype
    ranks = sum(t.shape[1] for t in factors if t is not None)
    per_token = 4 * (chosen * (2 * (inner + ranks) + padded(max(inner, dim)) + 8) + 6 * padded(dim))
    for first, size in chunks(x.numel() // dim, per_token):
        parts = [t[first : first + size] for t in rows]
        ready = tuple(contiguous(t.to(dtype)) for t, dtype in zip(parts, dtypes, strict=False))
        found = _chunk((*ready, *factors, *factor_grads), tensors, activation, limit, formats)
        for target, values in zip(parts[-2:], found, strict=True):
            target.copy_(values)
    return *results, *(t for t in factor_grads if t is not None)
