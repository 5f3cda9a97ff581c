"""Choosing each token's experts, as a torch operator and with a gradient for the weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..quantized.linear import Int8Linear
from ..quantized.weights import matrices
from ..runtime import operators
from ..runtime.prepared import Prepared
from ..runtime.tensors import FLOAT_DTYPES, FORMATS, check, contiguous, tagged
from ..runtime.threads import pool, threads
from .experts import MAX_EXPERTS
from .routing_kernels import TOKENS, RouteJob, logits_kernel, route_kernel

Routes = tuple[Tensor, Tensor]


def _check_shapes(x: Tensor, gate: Tensor, chosen: int) -> None:
    if gate.dim() != 2 or not 1 <= chosen <= gate.shape[0] <= MAX_EXPERTS or gate.shape[1] == 0:
        raise ValueError(
            f"gate.weight has shape {list(gate.shape)}, but must be [experts, dim], with from "
            f"num_activated_experts ({chosen}) to {MAX_EXPERTS} experts"
        )
    if x.dim() == 0 or x.shape[-1] != gate.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be {gate.shape[1]}")


def empty_routes(x: Tensor, gate: Tensor, chosen: int) -> Routes:
    _check_shapes(x, gate, chosen)
    shape = (*x.shape[:-1], chosen)
    return x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=torch.float32)


def plan_routing(
    x: Tensor, gate: Tensor, scales: Tensor | None, chosen: int, renormalize: bool
) -> Callable[[int, int, int], None]:
    """Check a call. Returns a function of the addresses of a contiguous x, indices and weights."""
    check("x", x, FLOAT_DTYPES)
    _check_shapes(x, gate, chosen)
    if scales is None:
        check("gate.weight", gate, FLOAT_DTYPES)
    else:
        matrices(("gate.weight", "gate.scales", ""), gate, scales, None, gate.shape)
    if contiguous(gate) is not gate:
        raise ValueError(
            "gate.weight is read in place; store gate.weight.resolve_neg().contiguous()"
        )
    experts, dim = gate.shape
    tokens = x.numel() // dim
    tasks, shared = -(-tokens // TOKENS), pool(tokens * experts * dim * gate.itemsize)
    outer_pool, inner_pool = (shared, 0) if tasks >= threads() else (0, shared)
    logits = logits_kernel(FORMATS[x.dtype], FORMATS[gate.dtype]).address
    sizes = (tokens, experts, dim, chosen, renormalize)
    job = RouteJob(0, 0, 0, gate.data_ptr(), tagged(scales), *sizes, logits, inner_pool)
    return route_kernel.bind(job, 3, tasks, outer_pool)


@Prepared
def _prepared(inputs: Any, tensors: Any, chosen: int, renormalize: bool) -> Callable[..., Routes]:
    (x,), (gate, scales) = inputs, tensors
    launch, shape = plan_routing(x, gate, scales, chosen, renormalize), (*x.shape[:-1], chosen)

    def run(x: Tensor) -> Routes:
        x, indices = contiguous(x), x.new_empty(*shape, dtype=torch.int64)
        weights = torch.empty_like(indices, dtype=torch.float32)
        launch(x.data_ptr(), indices.data_ptr(), weights.data_ptr())
        return indices, weights

    return run


def _route(x: Tensor, gate: Tensor, scales: Tensor | None, chosen: int, renormalize: bool) -> Any:
    return _prepared((x,), (gate, scales), chosen, renormalize)


_ROUTE = operators.define(
    "route(Tensor x, Tensor gate, Tensor? scales, int chosen, bool renormalize)"
    " -> (Tensor, Tensor)",
    _route,
    lambda x, gate, _, chosen, __: empty_routes(x, gate, chosen),
)
# `route` below detaches the inputs, and gives the weights their gradient in plain torch.
operators.refuse_gradient(_ROUTE, "the route operator has no gradient; call MoEFeedForward.route")


def _softmax_at(logits: Tensor, indices: Tensor, renormalize: bool) -> Tensor:
    if renormalize:
        return logits.gather(-1, indices).softmax(-1)
    return logits.softmax(-1).gather(-1, indices)


def plain_gate(gate: nn.Module) -> tuple[Tensor, Tensor | None] | None:
    """The weight and scales of a gate that the kernel can stand in for."""
    parameters: Any = gate._parameters  # quicker than attributes
    if operators.is_hooked(gate) or parameters.get("bias") is not None:
        return None
    if type(gate) is Int8Linear:
        return gate.weight, gate.scales
    weight = parameters.get("weight") if type(gate) is nn.Linear else None
    return (weight, None) if weight is not None and weight.is_contiguous() else None


def route(x: Tensor, gate: nn.Module, chosen: int, renormalize: bool) -> Routes:
    """Each token's experts [..., A], best first, and their float32 weights [..., A]."""
    if (tensors := plain_gate(gate)) is None:
        logits = gate(x).float()  # an adapter, say, or a hook that records the logits
        indices = logits.sort(dim=-1, descending=True, stable=True).indices[..., :chosen]
        return indices, _softmax_at(logits, indices, renormalize)

    weight, scales = tensors
    if not operators.is_watched(x, weight):
        return _route(x, weight, scales, chosen, renormalize)
    indices, weights = _ROUTE(x.detach(), weight.detach(), scales, chosen, renormalize)
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        with torch.autocast("cpu", enabled=False):
            logits = x.float() @ weight.float().T
            again = _softmax_at(logits if scales is None else logits * scales, indices, renormalize)
        weights = weights + (again - again.detach())  # the kernel's bits, with torch's gradient
    return indices, weights
