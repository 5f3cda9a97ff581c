"""The dense int8 product as a torch operator, with its gradient."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..runtime import operators
from ..runtime.prepared import Prepared
from ..runtime.scratch import chunks
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous, tagged
from .packing import choose_packing
from .products import Matrices
from .projection import one_group, padded_zeros, project_back, projector
from .weights import MAX_CHANNELS, matrices

_one_group = lru_cache(maxsize=64)(one_group)


def _check_shapes(x: Tensor, weight: Tensor, axis: int) -> None:
    if weight.dim() != 2 or 0 in weight.shape or max(weight.shape) > MAX_CHANNELS:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; it needs two sizes from 1 to {MAX_CHANNELS}"
        )
    if x.dim() == 0 or x.shape[-1] != weight.shape[axis]:
        raise ValueError(
            f"x has shape {list(x.shape)}, but its last size must be {weight.shape[axis]}"
        )


def _checked(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, axis: int) -> Matrices:
    check("x", x, FLOAT_DTYPES)
    _check_shapes(x, weight, axis)
    return matrices(("weight", "scales", "bias"), weight, scales, bias, weight.shape)


@Prepared
def _prepared(inputs: tuple[Tensor], tensors: Any, int8: bool) -> Callable[[Tensor], Tensor]:
    (x,), (weight, scales, bias) = inputs, tensors
    weights = _checked(x, weight, scales, bias, 1)
    (rows, channels), packing = weight.shape, choose_packing(x.itemsize, int8)
    shape, row_bytes = (*x.shape[:-1], rows), packing.row_bytes(channels)
    is_ready = contiguous(x) is x
    parts = [
        projector(first, size, (rows, channels), weights, packing, _one_group(size, row_bytes))
        for first, size in chunks(x.numel() // channels, row_bytes)
    ]

    def run(x: Tensor) -> Tensor:
        x, out = x if is_ready else contiguous(x), x.new_empty(*shape)
        for project in parts:
            project(tagged(x), tagged(out))
        return out

    return run


def _linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, int8: bool) -> Any:
    return _prepared((x,), (weight, scales, bias), int8)


def _linear_back(grad: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    weights = _checked(grad, weight, scales, None, 0)
    rows, channels = weight.shape
    out, grad = grad.new_empty((*grad.shape[:-1], channels)), grad.reshape(-1, rows)
    for first, size in chunks(len(grad), 4 * (rows + channels)):
        sums = padded_zeros(size, channels)
        project_back(
            contiguous(grad[first : first + size].float()),
            weights,
            _one_group(size, 4 * rows),
            sums,
        )
        out.view(-1, channels)[first : first + size] = sums
    return out


def _fake(x: Tensor, weight: Tensor, axis: int) -> Tensor:
    _check_shapes(x, weight, axis)
    return x.new_empty((*x.shape[:-1], weight.shape[1 - axis]))


_LINEAR = operators.define(
    "int8_linear(Tensor x, Tensor weight, Tensor scales, Tensor? bias, bool int8) -> Tensor",
    _linear,
    lambda x, weight, *_: _fake(x, weight, 1),
)
_LINEAR_BACK = operators.define(
    "int8_linear_backward(Tensor grad, Tensor weight, Tensor scales) -> Tensor",
    _linear_back,
    lambda grad, weight, _: _fake(grad, weight, 0),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operators.refuse_frozen(("scales",), (inputs[2],))
    ctx.save_for_backward(inputs[1], inputs[2])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    grad_x = _LINEAR_BACK(grad, *ctx.saved_tensors) if needs[0] else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if needs[3] else None
    return grad_x, None, None, grad_bias, None


# The two operators are each other's transpose, so derivatives of any order are right.
operators.define_gradient(_LINEAR, _backward, _save)
operators.define_gradient(
    _LINEAR_BACK,
    lambda ctx, grad: (_LINEAR(grad, *ctx.saved_tensors, None, False), None, None),
    _save,
)


def int8_linear(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, int8: bool
) -> Tensor:
    x = operators.autocast(x)
    run = _LINEAR if operators.is_watched(x, scales, bias) else _linear
    return run(x, weight, scales, bias, int8)
