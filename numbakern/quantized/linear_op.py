"""The dense int8 product as a torch operator, with its gradient."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..runtime import operators
from ..runtime.scratch import chunk_size
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous
from .packing import choose_packing
from .products import Matrices
from .projection import one_group, padded_zeros, project, project_back
from .weights import MAX_CHANNELS, matrices

_MAX_CHUNK_TOKENS = 4224  # 32 full products: enough to hide the cost of a call
_one_group = lru_cache(maxsize=64)(one_group)


def _check_shapes(x: Tensor, weight: Tensor, axis: int) -> None:
    if weight.dim() != 2 or 0 in weight.shape or max(weight.shape) > MAX_CHANNELS:
        raise ValueError(
            f"weight has shape {list(weight.shape)}; it must have two sizes from 1 to {MAX_CHANNELS}"
        )
    if x.dim() == 0 or x.shape[-1] != weight.shape[axis]:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be {weight.shape[axis]}")


def _checked(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, axis: int) -> Matrices:
    check("x", x, FLOAT_DTYPES)
    _check_shapes(x, weight, axis)
    return matrices(("weight", "scales", "bias"), weight, scales, bias, weight.shape)


def _chunks(x: Tensor, out: Tensor, bytes_per_token: int) -> Any:
    tokens = x.shape[0]
    size = tokens and min(chunk_size(tokens, bytes_per_token), _MAX_CHUNK_TOKENS)
    if size == tokens:
        return [(x, out)] if tokens else []
    return zip(x.split(size), out.split(size), strict=True)


def _linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, int8: bool) -> Tensor:
    weights = _checked(x, weight, scales, bias, 1)
    rows, channels = weight.shape
    out = x.new_empty((*x.shape[:-1], rows))
    packing = choose_packing(x.itemsize, int8)
    row_bytes = packing.row_bytes(channels)
    for part, result in _chunks(contiguous(x).view(-1, channels), out.view(-1, rows), row_bytes):
        project(part, weights, packing, _one_group(part.shape[0], row_bytes), result)
    return out


def _linear_back(grad: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    weights = _checked(grad, weight, scales, None, 0)
    rows, channels = weight.shape
    out = grad.new_empty((*grad.shape[:-1], channels))
    for part, result in _chunks(grad.reshape(-1, rows), out.view(-1, channels), 4 * (rows + channels)):
        part, sums = contiguous(part.float()), padded_zeros(*result.shape)
        project_back(part, weights, _one_group(part.shape[0], 4 * rows), sums)
        result.copy_(sums)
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
    _LINEAR_BACK, lambda ctx, grad: (_LINEAR(grad, *ctx.saved_tensors, None, False), None, None), _save
)


def int8_linear(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, int8: bool) -> Tensor:
    x = operators.autocast(x)
    run = _LINEAR if operators.is_watched(x, scales, bias) else _linear
    return run(x, weight, scales, bias, int8)
