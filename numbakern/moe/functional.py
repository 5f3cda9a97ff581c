"""`fused_experts`, and the torch operators behind it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..quantized.weights import is_int8
from ..runtime import operators
from .adapters import FACTORS, Adapters
from .backward import backward
from .experts import ALL_INT8, Experts, check_shapes, flatten, unflatten
from .forward import forward
from .routing import Router, Routes

_TENSORS = (
    "Tensor x, Tensor indices, Tensor weights, Tensor w1, Tensor w2, Tensor? w3, Tensor? scales1, "
    "Tensor? scales2, Tensor? scales3, Tensor? bias1, Tensor? bias2, Tensor? bias3"
)
_FACTORS = "Tensor? first_a, Tensor? first_b, Tensor? last_a, Tensor? last_b"
_OPTIONS = "str activation, float? limit, bool int8, ScalarType out_dtype"
_FORMATS = f'str formats="{ALL_INT8}", Tensor[]? others=None'  # as `flatten` gives them
_INPUTS = 3  # x, indices and weights come first, and then the `Experts`
_END = _INPUTS + len(Experts._fields)


def _split(arguments: Sequence[Any], options: int) -> tuple[Any, Any, Any]:
    """An operator's inputs, its flat weights, and its options with the formats last."""
    given = arguments[_END + options :]  # the dispatcher leaves out those at their defaults
    formats, others = given[0] if given else ALL_INT8, given[1] if len(given) > 1 else None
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


_EXPERTS = operators.define(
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


_ADAPTED = operators.define(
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


for _pair in ((_EXPERTS, _EXPERTS_BACKWARD), (_ADAPTED, _ADAPTED_BACKWARD)):
    operators.define_gradient(_pair[0], _backward, _save)
    operators.refuse_gradient(_pair[1], "quantised experts have no second derivative")


def apply_experts(
    x: Tensor,
    routes: Router | Routes,
    experts: Experts,
    activation: str,
    limit: float | None,
    activation_dtype: torch.dtype | None,
    out_dtype: torch.dtype,
    adapters: Adapters | None = None,
) -> Tensor:
    """Every call of the experts comes through here. A `Router` becomes part of their program,
    unless something watches: that must see it as an operator of its own.
    """
    tensors, formats = flatten(experts)
    int8 = is_int8(activation_dtype, default=formats != ALL_INT8)
    options = activation, limit, int8, out_dtype, formats
    factors = adapters.factors() if adapters else ()
    if operators.is_watched(x, routes[0], routes[1], *tensors, *factors):
        count, operator = len(experts), _ADAPTED if adapters else _EXPERTS
        others = [*tensors[count:]] or None
        return operator(*factors, x, *routes.of(x), *tensors[:count], *options, others)
    if type(routes) is Router and not adapters:
        return forward((x,), routes[:2] + tensors, routes[2:], *options)
    return forward((x, *routes.of(x), *factors), tensors, None, *options)


def fused_experts(
    x: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    w3: Tensor | None,
    scales1: Tensor | None,
    scales2: Tensor | None,
    scales3: Tensor | None,
    *,
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    bias3: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    activation_dtype: torch.dtype | None = None,
) -> Tensor:
    """The weighted sum of each token's experts, `W2 @ (activation(W1 @ x) * (W3 @ x))`.

    Args:
        x: [..., D] in bfloat16, float16 or float32. The result has its shape and dtype.
        expert_indices: [..., A], int32 or int64, in any order. They may repeat; -1 is the last.
        expert_weights: [..., A], float.
        w1, w3: int8 [E, I, D]. Views are read in place as long as each row is contiguous, so they
            may be the halves of one tensor. `w3` and `scales3` are None for experts with no gate.
        w2: int8 [E, D, I].
        scales1, scales2, scales3: one float for each row: [E, I], [E, D] and [E, I].
            In place of codes and scales, each weight may be a `QuantizedWeight` and None.
        bias1, bias2, bias3: shaped like the scales, and added after them.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", or gpt-oss's "clamped_swiglu".
        limit: clamps `W1 @ x` from above and `W3 @ x` on both sides. "clamped_swiglu" has 7.
        activation_dtype: `torch.int8` rounds activations to 8 bits in small groups, for speed.
            That is the default for a `QuantizedWeight` in blocks; `torch.int16` keeps 16.

    Gradients reach `x` and `expert_weights`. An expert that does not exist raises IndexError, and
    a wrong dtype, shape, device or layout TypeError or ValueError.

    >>> codes, scales = torch.ones(4, 8, 8, dtype=torch.int8), torch.ones(4, 8)
    >>> x, indices, weights = torch.ones(1, 8), torch.tensor([[0, 3]]), torch.tensor([[0.5, 0.5]])
    >>> fused_experts(x, indices, weights, *[codes] * 3, *[scales] * 3, activation="relu")[0, 0]
    tensor(512.)
    """
    x = operators.autocast(x)
    experts = Experts(w1, w2, w3, scales1, scales2, scales3, bias1, bias2, bias3)
    routes = Routes(expert_indices, expert_weights)
    return apply_experts(x, routes, experts, activation, limit, activation_dtype, x.dtype)
