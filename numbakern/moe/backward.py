"""The experts' backward pass. It recomputes the first projections, so nothing large is saved.

sort, pack x -> W1, W3 -> grad @ W2 -> the activation's slope -> @ W1 -> @ W3 -> sum
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..codegen import Typed
from ..quantized.phases import Rounding, add_transposed, padded
from ..quantized.stored import describe
from ..runtime.prepared import Prepared
from ..runtime.program import Program
from ..runtime.scratch import chunks
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous, typed
from .activations import ACTIVATIONS, check_activation
from .experts import bad_index, check_indices, checked
from .kernels.activate import ActivateBackJob, BiasBackJob, activate_back_kernel, bias_back_kernel
from .phases import add_gate_and_up, add_sorting, add_sum


@Prepared
def _chunk(
    inputs: Any, tensors: Any, activation: str, limit: float, formats: str
) -> Callable[..., Any]:
    """For contiguous [T, ...] inputs, with the gradient in float32 and the indices in int64."""
    (_, x, indices, weights), program = inputs, Program()
    w = checked(x, indices, weights, tensors, formats)
    (experts, inner, dim), (tokens, chosen) = w.shape, indices.shape
    grad, x_at, indices_at, weights_at, x_grads, weight_grads = program.arguments(6)

    chunk = add_sorting(program, indices_at, 0, tokens, chosen, experts)
    room = program.room(4 * chunk.size * 2 * inner)
    gate, up = add_gate_and_up(
        program, w, chunk, typed(x_at, x.dtype), Rounding(x.itemsize, int8=False), room
    )
    sums = program.room(4 * chunk.size * padded(max(inner, dim)))  # of the hidden values, then of x
    add_transposed(program, w.w2, chunk.slots, grad, sums)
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
    add_transposed(program, w.w1, chunk.own_slots, gate, sums)
    if w.w3:
        add_transposed(program, w.w3, chunk.own_slots, up, sums, adds=True)  # type: ignore[arg-type]
    add_sum(program, chunk, sums, padded(dim), Typed(), typed(x_grads, x.dtype), dim)
    launch = program.finish(chunk.size * 5 * inner * dim)

    def run(*inputs: Tensor) -> tuple[Tensor, Tensor]:
        results = inputs[1].new_empty(tokens, dim), inputs[0].new_empty(tokens, chosen)
        if bad := launch(*map(Tensor.data_ptr, (*inputs, *results))):
            raise bad_index(inputs[2], bad - 1, experts)
        return results

    return run


def backward(
    grad: Tensor,
    inputs: tuple[Tensor, ...],
    tensors: tuple[Any, ...],
    activation: str,
    limit: float | None,
    formats: str,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the routing weights."""
    (x, indices, weights), limit = inputs, check_activation(activation, limit)
    experts, inner, dim = checked(x, indices, weights, tensors, formats).shape
    chosen = indices.shape[-1]
    check("grad", grad, FLOAT_DTYPES)
    if grad.shape != x.shape:
        raise ValueError(f"grad has shape {list(grad.shape)}, but x has {list(x.shape)}")
    check_indices(indices, experts)

    results = x.new_empty(x.shape), weights.new_empty(weights.shape)
    rows = [t.reshape(-1, t.shape[-1]) for t in (grad, *inputs, *results)]
    dtypes = torch.float32, x.dtype, torch.int64, weights.dtype
    per_token = 4 * (chosen * (2 * inner + padded(max(inner, dim)) + 8) + 6 * padded(dim))
    for first, size in chunks(x.numel() // dim, per_token):
        parts = [t[first : first + size] for t in rows]
        ready = tuple(contiguous(t.to(dtype)) for t, dtype in zip(parts, dtypes, strict=False))
        found = _chunk(ready, tensors, activation, limit, formats)
        for target, values in zip(parts[-2:], found, strict=True):
            target.copy_(values)
    return results
