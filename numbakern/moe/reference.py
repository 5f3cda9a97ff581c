"""The layer in plain torch and float64: the specification, and the oracle of the tests."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .experts import Experts

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
    "clamped_swiglu": lambda x: x * torch.sigmoid(1.702 * x),
}


def route(x: Tensor, gate: Tensor, chosen: int, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    probabilities = (x.double() @ gate.double().T).softmax(-1)  # [T, E]
    weights, indices = (t[:, :chosen] for t in probabilities.sort(descending=True, stable=True))
    return indices, weights / weights.sum(-1, keepdim=True) if renormalize else weights  # [T, A]


def _linear(x: Tensor, e: int, codes: Tensor, scales: Any, bias: Tensor | None) -> Tensor:
    """Without scales, `codes` are the weights themselves."""
    y = x @ codes[e].double().T * (1 if scales is None else scales[e].double())
    return y if bias is None else y + bias[e].double()


def activate(gate: Tensor, up: Tensor | None, activation: str, limit: float | None) -> Tensor:
    shift, default_limit = (1, 7.0) if activation == "clamped_swiglu" else (0, torch.inf)
    limit = limit or default_limit
    hidden = _ACTIVATIONS[activation](gate.clamp(max=limit))
    return hidden if up is None else hidden * (up.clamp(-limit, limit) + shift)


def experts(
    x: Tensor,  # [T, D]
    indices: Tensor,  # [T, A]
    weights: Tensor,  # [T, A]
    w: Experts,
    activation: str = "silu",
    limit: float | None = None,
) -> Tensor:
    x, y = x.double(), torch.zeros(x.shape, dtype=torch.float64)
    for e in indices.unique().tolist():
        token, choice = torch.where(indices == e)
        gate = _linear(x[token], e, w.w1, w.scales1, w.bias1)  # [tokens, I]
        up = None if w.w3 is None else _linear(x[token], e, w.w3, w.scales3, w.bias3)
        result = _linear(activate(gate, up, activation, limit), e, w.w2, w.scales2, w.bias2)
        y = y.index_add(0, token, result * weights[token, choice, None].double())
    return y
