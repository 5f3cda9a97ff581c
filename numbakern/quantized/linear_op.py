"""The dense product as a torch operator, with its gradient. Its name is older than the formats."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..runtime import operators
from ..runtime.prepared import Prepared
from ..runtime.scratch import borrow, chunks, give_back
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous
from ..runtime.views import rows_of
from . import loops
from .kernels.transposed import padded
from .planning import Rounding, dense_batches, for_products, for_transposed, one_matrix
from .stored import MAX_CHANNELS, Stored, check_stored, format_named


def _shape(x: Tensor, weight: Tensor, format: str, axis: int) -> tuple[int, ...]:
    """The checks that need no memory, so that tracing makes them too."""
    shape = Stored(format_named(format), (weight,)).shape
    if len(shape) != 2 or 0 in shape or max(shape) > MAX_CHANNELS:
        raise ValueError(
            f"weight has shape {list(shape)}; it needs two sizes from 1 to {MAX_CHANNELS}"
        )
    if x.dim() == 0 or x.shape[-1] != shape[axis]:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be {shape[axis]}")
    return shape


def _checked(x: Tensor, tensors: Any, format: str, axis: int) -> Stored:
    (weight, scales, bias), shape = tensors, _shape(x, tensors[0], format, axis)
    check("x", x, FLOAT_DTYPES)
    weights = Stored(format_named(format), (weight,), (scales,), bias)
    check_stored(("weight", "scales", "bias"), weights, shape)
    return weights


def _for_chunk(stored: Stored, rounding: Rounding, tokens: int) -> tuple[Any, Any]:
    return for_products([stored], rounding, tokens, dense_batches(tokens))[0], one_matrix(tokens)


@Prepared
def _forward(inputs: Any, tensors: Any, int8: bool, format: str) -> Callable[[Tensor], Tensor]:
    (x,), stored = inputs, _checked(inputs[0], tensors, format, 1)
    (rows, channels), rounding = stored.shape, Rounding(x.itemsize, int8)
    row_bytes = rounding.form(stored.format).row_bytes(channels)
    calls = [
        (first, size, *_for_chunk(stored, rounding, size))
        for first, size in chunks(x.numel() // channels, row_bytes)
    ]
    shape, is_ready = (*x.shape[:-1], rows), contiguous(x) is x

    def run(x: Tensor) -> Tensor:
        x, out = x if is_ready else contiguous(x), x.new_empty(*shape)
        for first, size, weights, batches in calls:
            scratch = borrow(size * row_bytes)
            source, target = rows_of(x, first, size, channels), rows_of(out, first, size, rows)
            loops.linear(source, weights, batches, scratch, target)
            give_back(scratch)
        return out

    return run


@Prepared
def _transposed(inputs: Any, tensors: Any, format: str) -> Callable[[Tensor], Tensor]:
    """For one chunk of contiguous float32 gradients."""
    (grad,), stored = inputs, _checked(inputs[0], tensors, format, 0)
    (rows, channels), tokens = stored.shape, len(grad)
    weights, batches, width = for_transposed(stored), one_matrix(tokens), padded(channels)

    def run(grad: Tensor) -> Tensor:
        sums = grad.new_empty(tokens, width)
        source, target = rows_of(grad, 0, tokens, rows), rows_of(sums, 0, tokens, width)
        loops.linear_transposed(source, weights, batches, target)
        return sums[:, :channels]

    return run


def _linear(x: Tensor, weight: Tensor, scales: Any, bias: Any, int8: bool, format: str) -> Tensor:
    return _forward((x,), (weight, scales, bias), int8, format)


def _linear_back(grad: Tensor, weight: Tensor, scales: Any, format: str) -> Tensor:
    rows, channels = _checked(grad, (weight, scales, None), format, 0).shape
    out, grad = grad.new_empty((*grad.shape[:-1], channels)), grad.reshape(-1, rows)
    for first, size in chunks(len(grad), 4 * (rows + padded(channels))):
        part = contiguous(grad[first : first + size].float())
        sums = _transposed((part,), (weight, scales, None), format)
        out.view(-1, channels)[first : first + size] = sums
    return out


def _fake(x: Tensor, weight: Tensor, _: Any, __: Any, ___: bool, format: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], _shape(x, weight, format, 1)[0]))


def _fake_back(grad: Tensor, weight: Tensor, _: Any, format: str) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], _shape(grad, weight, format, 0)[1]))


_LINEAR = operators.define(
    "quantized_linear(Tensor x, Tensor weight, Tensor? scales, Tensor? bias, bool int8, "
    "str format) -> Tensor",
    _linear,
    _fake,
)
linear_backward = operators.define(
    "quantized_linear_backward(Tensor grad, Tensor weight, Tensor? scales, str format) -> Tensor",
    _linear_back,
    _fake_back,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operators.refuse_frozen(("weight", "scales"), inputs[1:3])
    ctx.save_for_backward(*inputs[1:3])
    ctx.format = inputs[-1]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    needs = ctx.needs_input_grad
    grad_x = linear_backward(grad, *ctx.saved_tensors, ctx.format) if needs[0] else None
    grad_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32) if needs[3] else None
    return grad_x, None, None, grad_bias, None, None


def _backward_of_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _LINEAR(grad, *ctx.saved_tensors, None, False, ctx.format), None, None, None


# The two operators are each other's transpose, so derivatives of any order are right.
operators.define_gradient(_LINEAR, _backward, _save)
operators.define_gradient(linear_backward, _backward_of_backward, _save)


def linear(
    x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, int8: bool, format: str
) -> Tensor:
    x = operators.autocast(x)
    if operators.is_watched(x, weight, scales, bias):
        return _LINEAR(x, weight, scales, bias, int8, format)
    return _forward((x,), (weight, scales, bias), int8, format)
