"""The experts' backward pass. It recomputes the first projections, so nothing large is saved."""

import torch
from torch import Tensor

from ..quantized.packing import choose_packing
from ..quantized.projection import Grouping, padded_zeros, project_back, projector
from ..runtime.scratch import chunks
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous, tagged
from ..runtime.threads import pool
from .activations import ACTIVATIONS, ActivateBackJob, activate_back_kernel
from .experts import Experts, check_indices, describe


def backward(
    grad: Tensor,
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    activation: str,
    limit: float,
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the routing weights."""
    w1, w2, w3 = describe(x, indices, weights, experts)
    check("grad", grad, FLOAT_DTYPES)
    if grad.shape != x.shape:
        raise ValueError(f"grad has shape {list(grad.shape)}, but x has {list(x.shape)}")
    (count, inner, dim), chosen = experts.w1.shape, indices.shape[-1]
    check_indices(indices, count)
    grad_x, grad_weights = x.new_empty(x.shape), weights.new_empty(weights.shape)

    packing = choose_packing(x.itemsize, int8=False)
    first_projections = [w1] if experts.w3 is None else [w1, w3]
    per_token = 4 * (chosen * (3 * inner + 3 * dim + 128) + 3 * dim)
    tensors = [
        t.reshape(-1, t.shape[-1]) for t in (grad, x, indices, weights, grad_x, grad_weights)
    ]
    for first, size in chunks(x.numel() // dim, per_token):
        grad_y, x, indices, weights, to_x, to_weights = (t[first : first + size] for t in tensors)
        grad_y, x = contiguous(grad_y.float()), contiguous(x)
        expert, order = (indices.flatten().long() % count).sort(stable=True)
        starts = torch.searchsorted(expert, torch.arange(count + 1, device="cpu"))
        token, slots = order // chosen, order.numel()

        by_token = Grouping(starts, token * packing.row_bytes(dim))
        gate_and_up = grad_y.new_empty(len(first_projections), slots, inner)
        for matrices, out in zip(first_projections, gate_and_up, strict=True):
            project = projector(0, len(x), (inner, dim), matrices, packing, by_token)
            project(tagged(x), tagged(out))
        grad_hidden = padded_zeros(slots, inner)
        project_back(grad_y, w2, Grouping(starts, token * (4 * dim)), grad_hidden)

        per_slot = weights.flatten()[order].float()
        up = 0 if experts.w3 is None else gate_and_up[1].data_ptr()
        hidden = (grad_hidden.data_ptr(), grad_hidden.stride(0))
        job = ActivateBackJob(
            gate_and_up.data_ptr(), up, *hidden, per_slot.data_ptr(), inner, limit
        )
        activate_back_kernel(ACTIVATIONS[activation])(job, slots, pool(4 * slots * inner))
        if experts.bias2 is not None:
            per_slot += grad_y[token].mul_(experts.bias2[expert]).sum(-1)
        to_weights.view(-1)[order] = per_slot.to(to_weights.dtype)

        grad_slots = padded_zeros(slots, dim)
        in_order = Grouping(starts, torch.arange(slots, device="cpu") * (4 * inner))
        for matrices, grad_out in zip(first_projections, gate_and_up, strict=True):
            project_back(grad_out, matrices, in_order, grad_slots)
        to_x.copy_(torch.zeros_like(grad_y).index_add_(0, token, grad_slots))
    return grad_x, grad_weights
