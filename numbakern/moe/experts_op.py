"""The experts as torch operators, with and without adapters, and their gradients."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..runtime import operators
from .adapters import FACTORS
from .backward import backward
from .experts import Experts, check_shapes, unflatten
from .forward import forward

_TENSORS = (
    "Tensor x, Tensor indices, Tensor weights, Tensor w1, Tensor w2, Tensor? w3, Tensor? scales1, "
    "Tensor? scales2, Tensor? scales3, Tensor? bias1, Tensor? bias2, Tensor? bias3"
)
_FACTORS = "Tensor? first_a, Tensor? first_b, Tensor? last_a, Tensor? last_b"
_OPTIONS = "str activation, float? limit, bool int8, ScalarType out_dtype"
_FORMATS = "str formats, Tensor[]? others"  # as `flatten` gives them
_INPUTS = 3  # x, indices and weights come first, and then the `Experts`
_END = _INPUTS + len(Experts._fields)


def _split(arguments: Sequence[Any], options: int) -> tuple[Any, Any, Any]:
    """An operator's inputs, its flat weights, and its options with the formats last."""
    formats, others = arguments[_END + options :]
    tensors = (*arguments[_INPUTS:_END], *(others or ()))
    return tuple(arguments[:_INPUTS]), tensors, (*arguments[_END : _END + options], formats)


def _run(*arguments: Any) -> Any:
    inputs, tensors, options = _split(arguments, 4)
    return forward(inputs, tensors, None, *options)


def _fake(*arguments: Any) -> Tensor:
    (x, indices, weights), tensors, (*_, out_dtype, formats) = _split(arguments, 4)
    check_shapes(x, indices, weights, unflatten(tensors, formats).shape)
    return x.new_empty(x.shape, dtype=out_dtype)


def _run_backward(grad: Tensor, *arguments: Any) -> Any:
    inputs, tensors, options = _split(arguments, 2)
    return backward(grad, inputs, tensors, *options)


EXPERTS = operators.define(
    f"fused_experts({_TENSORS}, {_OPTIONS}, {_FORMATS}) -> Tensor",
    _run,
    _fake,
)
_EXPERTS_BACKWARD = operators.define(
    f"fused_experts_backward(Tensor grad, {_TENSORS}, str activation, float? limit, {_FORMATS})"
    " -> (Tensor, Tensor)",
    _run_backward,
    lambda _, x, __, weights, *___: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
)


def _run_adapted(*arguments: Any) -> Any:
    inputs, tensors, options = _split(arguments[FACTORS:], 4)
    return forward((*inputs, *arguments[:FACTORS]), tensors, None, *options)


def _run_adapted_backward(grad: Tensor, *arguments: Any) -> Any:
    inputs, tensors, options = _split(arguments[FACTORS:], 2)
    return list(backward(grad, (*inputs, *arguments[:FACTORS]), tensors, *options))


def _fake_adapted_backward(_: Tensor, *arguments: Any) -> list[Tensor]:
    x, _, weights = arguments[FACTORS:][:_INPUTS]
    return [t.new_empty(t.shape) for t in (x, weights, *arguments[:FACTORS]) if t is not None]


ADAPTED = operators.define(
    f"adapted_experts({_FACTORS}, {_TENSORS}, {_OPTIONS}, {_FORMATS}) -> Tensor",
    _run_adapted,
    lambda *arguments: _fake(*arguments[FACTORS:]),
)
_ADAPTED_BACKWARD = operators.define(
    f"adapted_experts_backward(Tensor grad, {_FACTORS}, {_TENSORS}, str activation, float? limit, "
    f"{_FORMATS}) -> Tensor[]",
    _run_adapted_backward,
    _fake_adapted_backward,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """For either operator: the adapted one has its factors in front."""
    *tensors, activation, limit, _, _, formats, others = inputs
    operators.refuse_frozen(Experts._fields, tuple(tensors[_INPUTS - _END :]))
    ctx.save_for_backward(*tensors, *(others or ()))
    ctx.options, ctx.factors = (activation, limit, formats), len(tensors) - _END


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    saved, count = ctx.saved_tensors, ctx.factors
    grad_x, grad_weights, *found = (_ADAPTED_BACKWARD if count else _EXPERTS_BACKWARD)(
        grad, *saved[: count + _END], *ctx.options, [*saved[count + _END :]] or None
    )
    grad_factors = [None if factor is None else found.pop(0) for factor in saved[:count]]
    needs = ctx.needs_input_grad[count + _INPUTS :]
    rest = ([None] * len(n) if isinstance(n, list) else None for n in needs)
    return *grad_factors, grad_x, None, grad_weights, *rest


for _pair in ((EXPERTS, _EXPERTS_BACKWARD), (ADAPTED, _ADAPTED_BACKWARD)):
    operators.define_gradient(_pair[0], _backward, _save)
    operators.refuse_gradient(_pair[1], "quantised experts have no second derivative")
