"""Choosing each token's experts, as a torch operator and with a gradient for the weights."""

import torch
from torch import Tensor, nn

from ..quantized.linear import Int8Linear
from ..quantized.weights import matrices
from ..runtime import operators
from ..runtime.tensors import FLOAT_DTYPES, FORMATS, check, contiguous
from ..runtime.threads import pool
from .experts import MAX_EXPERTS
from .routing_kernels import TOKENS, RouteJob, logits_kernel, route_kernel


def _empty_routes(x: Tensor, gate: Tensor, _: Tensor | None, chosen: int, __: bool) -> tuple[Tensor, Tensor]:
    if gate.dim() != 2 or not 1 <= chosen <= gate.shape[0] <= MAX_EXPERTS or gate.shape[1] == 0:
        raise ValueError(
            f"gate.weight has shape {list(gate.shape)}, but must be [experts, dim], with from "
            f"num_activated_experts ({chosen}) to {MAX_EXPERTS} experts"
        )
    if x.dim() == 0 or x.shape[-1] != gate.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be {gate.shape[1]}")
    shape = (*x.shape[:-1], chosen)
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=torch.float32)


def _route(
    x: Tensor, gate: Tensor, scales: Tensor | None, chosen: int, renormalize: bool
) -> tuple[Tensor, Tensor]:
    check("x", x, FLOAT_DTYPES)
    indices, weights = _empty_routes(x, gate, scales, chosen, renormalize)
    if scales is None:
        check("gate.weight", gate, FLOAT_DTYPES)
        tagged_scales = 0
    else:
        tagged_scales = matrices(("gate.weight", "gate.scales", ""), gate, scales, None, gate.shape).scales
    x, gate, (experts, dim) = contiguous(x), contiguous(gate), gate.shape
    tokens = x.numel() // dim
    tasks, threads = -(-tokens // TOKENS), pool(tokens * experts * dim)
    by_token = tasks >= torch.get_num_threads()
    job = RouteJob(
        x.data_ptr(),
        tokens,
        gate.data_ptr(),
        tagged_scales,
        experts,
        dim,
        chosen,
        renormalize,
        indices.data_ptr(),
        weights.data_ptr(),
        logits_kernel(FORMATS[x.dtype], FORMATS[gate.dtype]).address,
        0 if by_token else threads,
    )
    route_kernel(job, tasks, threads if by_token else 0)
    return indices, weights


_ROUTE = operators.define(
    "route(Tensor x, Tensor gate, Tensor? scales, int chosen, bool renormalize) -> (Tensor, Tensor)",
    _route,
    _empty_routes,
)
# `route` below detaches the inputs, and gives the weights their gradient in plain torch.
operators.refuse_gradient(_ROUTE, "the route operator has no gradient; call MoEFeedForward.route")


def _softmax_at(logits: Tensor, indices: Tensor, renormalize: bool) -> Tensor:
    if renormalize:
        return logits.gather(-1, indices).softmax(-1)
    return logits.softmax(-1).gather(-1, indices)


def route(x: Tensor, gate: nn.Module, chosen: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """Each token's experts [..., A], best first, and their float32 weights [..., A]."""
    kind = type(gate)
    is_ours = (kind is nn.Linear or kind is Int8Linear) and gate.bias is None
    if not is_ours or gate._forward_hooks or gate._forward_pre_hooks:
        logits = gate(x).float()  # an adapter, say, or a hook that records the logits
        indices = logits.sort(dim=-1, descending=True, stable=True).indices[..., :chosen]
        return indices, _softmax_at(logits, indices, renormalize)

    weight: Tensor = gate.weight  # type: ignore[assignment]
    scales = gate.scales if isinstance(gate, Int8Linear) else None
    if not operators.is_watched(x, weight):
        return _route(x, weight, scales, chosen, renormalize)
    indices, weights = _ROUTE(x.detach(), weight.detach(), scales, chosen, renormalize)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        with torch.autocast("cpu", enabled=False):
            logits = x.float() @ weight.float().T
            again = _softmax_at(logits if scales is None else logits * scales, indices, renormalize)
        weights = weights + (again - again.detach())  # the kernel's bits, with torch's gradient
    return indices, weights
