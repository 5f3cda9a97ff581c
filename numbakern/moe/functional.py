"""`fused_experts`, and the torch operators behind it."""

from typing import Any

import torch
from torch import Tensor

from ..quantized.weights import is_int8
from ..runtime import operators
from .activations import check_activation
from .backward import backward
from .experts import Experts, check_shapes
from .forward import Options, forward

_TENSORS = (
    "Tensor x, Tensor indices, Tensor weights, Tensor w1, Tensor w2, Tensor? w3, Tensor scales1, "
    "Tensor scales2, Tensor? scales3, Tensor? bias1, Tensor? bias2, Tensor? bias3"
)
_INPUTS = 3  # x, indices and weights come first; then the `Experts`, and last the `Options`
_EXPERTS_END = _INPUTS + len(Experts._fields)


def _run(*arguments: Any) -> Any:
    return forward(arguments[:_INPUTS], arguments[_INPUTS:_EXPERTS_END], *arguments[_EXPERTS_END:])


def _fake(x: Tensor, indices: Tensor, weights: Tensor, w1: Tensor, *rest: Any) -> Tensor:
    check_shapes(x, indices, weights, w1)
    return x.new_empty(x.shape, dtype=rest[-1])


def _run_backward(grad: Tensor, x: Tensor, indices: Tensor, weights: Tensor, *rest: Any) -> Any:
    *tensors, activation, limit = rest
    experts, limit = Experts(*tensors), check_activation(activation, limit)
    with torch.autocast("cpu", enabled=False):
        return backward(grad, x, indices, weights, experts, activation, limit)


_EXPERTS = operators.define(
    f"fused_experts({_TENSORS}, str activation, float? limit, bool int8, ScalarType out_dtype)"
    " -> Tensor",
    _run,
    _fake,
)
_EXPERTS_BACKWARD = operators.define(
    f"fused_experts_backward(Tensor grad, {_TENSORS}, str activation, float? limit)"
    " -> (Tensor, Tensor)",
    _run_backward,
    lambda _, x, __, weights, *___: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    operators.refuse_frozen(Experts._fields, inputs[_INPUTS:_EXPERTS_END])
    ctx.save_for_backward(*inputs[:_EXPERTS_END])
    ctx.options = Options(*inputs[_EXPERTS_END:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    activation, limit, *_ = ctx.options
    grad_x, grad_weights = _EXPERTS_BACKWARD(grad, *ctx.saved_tensors, activation, limit)
    return grad_x, None, grad_weights, *[None] * len(Experts._fields + Options._fields)


operators.define_gradient(_EXPERTS, _backward, _save)
operators.refuse_gradient(_EXPERTS_BACKWARD, "int8 experts have no second derivative")


def apply_experts(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    activation: str,
    limit: float | None,
    activation_dtype: torch.dtype | None,
    out_dtype: torch.dtype,
) -> Tensor:
    run = _EXPERTS if operators.is_watched(x, weights, *experts) else _run
    return run(
        x, indices, weights, *experts, activation, limit, is_int8(activation_dtype), out_dtype
    )


def fused_experts(
    x: Tensor,
    expert_indices: Tensor,
    expert_weights: Tensor,
    w1: Tensor,
    w2: Tensor,
    w3: Tensor | None,
    scales1: Tensor,
    scales2: Tensor,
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
        bias1, bias2, bias3: shaped like the scales, and added after them.
        activation: "silu", "gelu", "gelu_tanh", "relu", "relu2", or gpt-oss's "clamped_swiglu".
        limit: clamps `W1 @ x` from above and `W3 @ x` on both sides. "clamped_swiglu" has 7.
        activation_dtype: `torch.int8` rounds activations to 8 bits in small groups, for speed.

    Gradients reach `x` and `expert_weights`. An expert that does not exist raises IndexError, and
    a wrong dtype, shape, device or layout TypeError or ValueError.

    >>> codes, scales = torch.ones(4, 8, 8, dtype=torch.int8), torch.ones(4, 8)
    >>> x, indices, weights = torch.ones(1, 8), torch.tensor([[0, 3]]), torch.tensor([[0.5, 0.5]])
    >>> fused_experts(x, indices, weights, *[codes] * 3, *[scales] * 3, activation="relu")[0, 0]
    tensor(512.)
    """
    x = operators.autocast(x)
    experts = Experts(w1, w2, w3, scales1, scales2, scales3, bias1, bias2, bias3)
    options = (activation, limit, activation_dtype, x.dtype)
    return apply_experts(x, expert_indices, expert_weights, experts, *options)
