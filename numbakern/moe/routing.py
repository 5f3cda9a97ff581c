"""Choosing each token's experts: inside the layer's own call, or as an operator with a gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..codegen import table
from ..quantized.formats import FLOAT_FORMATS, INT8
from ..quantized.linear import Int8Linear
from ..quantized.linear_op import linear_backward
from ..quantized.stored import Stored, check_stored
from ..quantized.tensor import QuantizedWeight
from ..runtime import operators
from ..runtime._compat import PARAMETERS, is_hooked
from ..runtime.prepared import Prepared
from ..runtime.scratch import chunks
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous
from ..runtime.views import rows_of
from . import loops
from .experts import MAX_EXPERTS
from .planning import Gate, for_scores, routing_by
from .tasks import GivenRoutes


class Routes(NamedTuple):
    indices: Tensor  # [..., A]
    weights: Tensor  # [..., A]

    def of(self, _: Tensor) -> "Routes":
        return self


class Router(NamedTuple):
    """Routes that the kernels can work out by themselves."""

    gate: Tensor  # [E, D]
    scales: Tensor | None  # if that is int8
    chosen: int
    renormalize: bool

    def of(self, x: Tensor) -> Routes:
        run = _ROUTE if operators.is_watched(x, self.gate, self.scales) else _route
        return Routes(*run(x, *self))

    def as_gate(self) -> Gate:
        format = FLOAT_FORMATS.get(self.gate.dtype, INT8)
        return Gate(Stored(format, (self.gate,), (self.scales,)), self.renormalize)


def _softmax_at(logits: Tensor, indices: Tensor, renormalize: bool) -> Tensor:
    if renormalize:
        return logits.gather(-1, indices).softmax(-1)
    return logits.softmax(-1).gather(-1, indices)


def routing(x: Tensor, gate: nn.Module, chosen: int, renormalize: bool) -> Router | Routes:
    """A `Router` for a plain gate. Any other is called: an adapter, say, or one with a hook."""
    parameters = gate.__dict__[PARAMETERS]
    if not is_hooked(gate) and parameters.get("bias") is None:
        weight = parameters.get("weight") if type(gate) in (Int8Linear, nn.Linear) else None
        if type(weight) is QuantizedWeight:
            if weight.is_writable:
                return Router(weight.codes0, weight.scales0, chosen, renormalize)
        elif weight is not None and weight.is_contiguous():
            return Router(weight, None, chosen, renormalize)
    logits = gate(x).float()
    indices = logits.sort(dim=-1, descending=True, stable=True).indices[..., :chosen]
    return Routes(indices, _softmax_at(logits, indices, renormalize))


def empty_routes(x: Tensor, router: Router) -> Routes:
    """With the checks that need no memory, so that tracing makes them too."""
    gate, chosen = router.gate, router.chosen
    if gate.dim() != 2 or not 1 <= chosen <= gate.shape[0] <= MAX_EXPERTS or gate.shape[1] == 0:
        raise ValueError(
            f"gate.weight has shape {list(gate.shape)}, but must be [experts, dim], with from "
            f"num_activated_experts ({chosen}) to {MAX_EXPERTS} experts"
        )
    if x.dim() == 0 or x.shape[-1] != gate.shape[1]:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be {gate.shape[1]}")
    shape = (*x.shape[:-1], chosen)
    return Routes(x.new_empty(shape, dtype=torch.int64), x.new_empty(shape, dtype=torch.float32))


def check_router(x: Tensor, router: Router) -> Routes:
    """Returns empty routes."""
    gate, scales = router[:2]
    check("x", x, FLOAT_DTYPES)
    routes = empty_routes(x, router)
    if scales is None:
        check("gate.weight", gate, FLOAT_DTYPES)
    else:
        check_stored(
            ("gate.weight", "gate.scales", ""), Stored(INT8, (gate,), (scales,)), gate.shape
        )
    if contiguous(gate) is not gate:
        raise ValueError(
            "gate.weight is read in place; store gate.weight.resolve_neg().contiguous()"
        )
    return routes


def routes_in(indices: Tensor, weights: Tensor, first: int, tokens: int) -> GivenRoutes:
    """Views of some tokens' routes, which are contiguous, in int64 and float32."""
    chosen = indices.shape[-1]
    experts, shares = (rows_of(tensor, first, tokens, chosen) for tensor in (indices, weights))
    return experts.ravel(), shares.ravel()


@Prepared
def _routes(inputs: Any, tensors: Any, chosen: int, renormalize: bool) -> Callable[..., Any]:
    """The run also fills `logits` [T, E], if it is given that."""
    x, router = inputs[0], Router(tensors[0], tensors[1], chosen, renormalize)
    shape, (experts, dim) = check_router(x, router).indices.shape, router.gate.shape
    parts = chunks(x.numel() // dim, 4 * experts)
    most, gate = parts[0][1] if parts else 1, router.as_gate()
    scores, plan = for_scores(gate.weights, x.dtype, most), table(routing_by(gate, chosen))

    def run(x: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x, indices = contiguous(x), x.new_empty(*shape, dtype=torch.int64)
        weights = x.new_empty(*shape, dtype=torch.float32)
        for first, size in parts:
            if logits is None:
                room = np.empty((size, experts), np.float32)
            else:
                room = rows_of(logits, first, size, experts)
            routes = routes_in(indices, weights, first, size)
            loops.route(rows_of(x, first, size, dim), scores, plan, room, routes)
        return indices, weights

    return run


def _route(x: Tensor, gate: Tensor, scales: Tensor | None, chosen: int, renormalize: bool) -> Any:
    return _routes((x,), (gate, scales), chosen, renormalize)


def _logits(x: Tensor, router: Router) -> Tensor:
    """Of x [T, D]."""
    logits = x.new_empty(len(x), len(router.gate), dtype=torch.float32)
    _routes((x, logits), router[:2], *router[2:])
    return logits


def _route_back(
    grad: Tensor,
    x: Tensor,
    gate: Tensor,
    scales: Any,
    indices: Tensor,
    weights: Tensor,
    *flags: bool,
) -> tuple[Tensor, Tensor]:
    """In chunks and on our own matmul, where torch's would depend on the number of threads."""
    (renormalize, wants_gate), router = flags, Router(gate, scales, indices.shape[-1], True)
    check_router(x, router)
    (experts, dim), grad_x = gate.shape, x.new_empty(x.shape)
    grad_gate = gate.new_zeros(gate.shape if wants_gate else 0, dtype=torch.float32)
    format = FLOAT_FORMATS.get(gate.dtype, INT8).name
    rows = [t.reshape(-1, t.shape[-1]) for t in (grad, x, indices, weights, grad_x)]
    for first, size in chunks(x.numel() // dim, 4 * (5 * experts + 3 * dim)):
        grad, x, indices, weights, to_x = (t[first : first + size] for t in rows)
        x, pulls = contiguous(x), grad * weights
        total, slopes = pulls.sum(-1, keepdim=True), pulls.new_zeros(size, experts)
        slopes.scatter_(-1, indices, pulls - weights * total if renormalize else pulls)
        if not renormalize:
            slopes -= _logits(x, router).softmax(-1) * total
        to_x.copy_(linear_backward(slopes, gate, scales, format))
        if wants_gate:
            grad_gate += linear_backward(slopes.T, x, None, FLOAT_FORMATS[x.dtype].name)
    return grad_x, grad_gate


def _fake_back(_: Tensor, x: Tensor, gate: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), gate.new_empty(gate.shape if rest[-1] else 0, dtype=torch.float32)


_ROUTE = operators.define(
    "route(Tensor x, Tensor gate, Tensor? scales, int chosen, bool renormalize)"
    " -> (Tensor, Tensor)",
    _route,
    lambda x, *router: tuple(empty_routes(x, Router(*router))),
)
_ROUTE_BACK = operators.define(
    "route_backward(Tensor grad, Tensor x, Tensor gate, Tensor? scales, Tensor indices, "
    "Tensor weights, bool renormalize, bool wants_gate) -> (Tensor, Tensor)",
    _route_back,
    _fake_back,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    operators.refuse_frozen(("gate.scales",), inputs[2:3])
    ctx.save_for_backward(*inputs[:3], output[0], output[1].detach().clone())
    ctx.renormalize = inputs[4]


def _backward(ctx: Any, _: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, gate, scales, indices, _), wants_gate = (
        (saved := ctx.saved_tensors),
        ctx.needs_input_grad[1],
    )
    if not torch.is_grad_enabled():
        grad_x, grad_gate = _ROUTE_BACK(grad, *saved, ctx.renormalize, wants_gate)
        return grad_x, grad_gate if wants_gate else None, None, None, None

    def weights_of(x: Tensor, matrix: Tensor) -> Tensor:  # in plain torch, for second derivatives
        logits = x.float() @ matrix.T
        return _softmax_at(logits if scales is None else logits * scales, indices, ctx.renormalize)

    with torch.autocast("cpu", enabled=False):
        grad_x, grad_gate = torch.func.vjp(weights_of, x, gate.float())[1](grad)
    return grad_x, grad_gate if wants_gate else None, None, None, None


operators.define_gradient(_ROUTE, _backward, _save)
