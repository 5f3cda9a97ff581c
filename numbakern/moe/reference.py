"""The layer in plain torch and float64: the specification, and the oracle of the tests."""

import torch
from torch import Tensor
from torch.nn import functional

from .experts import Experts

_ACTIVATIONS = {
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


def _linear(x: Tensor, e: int, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return x @ codes[e].double().T * scales[e].double() + (0 if bias is None else bias[e].double())


def experts(
    x: Tensor,  # [T, D]
    indices: Tensor,  # [T, A]
    weights: Tensor,  # [T, A]
    w: Experts,
    activation: str = "silu",
    limit: float | None = None,
) -> Tensor:
    shift, default_limit = (1, 7.0) if activation == "clamped_swiglu" else (0, torch.inf)
    limit = limit or default_limit
    x, y = x.double(), torch.zeros(x.shape, dtype=torch.float64)
    for e in indices.unique().tolist():
        token, choice = torch.where(indices == e)
        gate = _linear(x[token], e, w.w1, w.scales1, w.bias1).clamp(max=limit)  # [tokens, I]
        hidden = _ACTIVATIONS[activation](gate)  # type: ignore[operator]
        if w.w3 is not None and w.scales3 is not None:
            hidden = hidden * (_linear(x[token], e, w.w3, w.scales3, w.bias3).clamp(-limit, limit) + shift)
        result = _linear(hidden, e, w.w2, w.scales2, w.bias2)  # [tokens, D]
        y = y.index_add(0, token, result * weights[token, choice, None].double())
    return y
