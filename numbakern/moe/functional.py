"""`fused_experts`, and the choice between a direct call and a torch operator."""

import torch
from torch import Tensor

from ..quantized.weights import is_int8
from ..runtime import operators
from .adapters import Adapters
from .experts import ALL_INT8, Experts, flatten
from .experts_op import ADAPTED, EXPERTS
from .forward import forward
from .routing import Router, Routes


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
    """Every call of the experts comes through here. A `Router` becomes part of their call,
    unless something watches: that must see it as an operator of its own.
    """
    tensors, formats = flatten(experts)
    int8 = is_int8(activation_dtype, default=formats != ALL_INT8)
    options = activation, limit, int8, out_dtype, formats
    factors = adapters.factors() if adapters else ()
    if operators.is_watched(x, routes[0], routes[1], *tensors, *factors):
        count, operator = len(experts), ADAPTED if adapters else EXPERTS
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
