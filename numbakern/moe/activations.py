"""What happens between an expert's two projections, and its derivative.

    gate = min(W1 x, limit);  up = clamp(W3 x, -limit, limit) + shift
    hidden = gate * pass_rate(gate) * up

Every activation here lets through a share of its input, so it is defined by that share and the
share's slope. An expert with no W3 has `up` = 1.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf, pi, sqrt
from numbers import Real

from ..codegen import FLOAT32, Vector, exp, fill, inline, maximum, normal_cdf, sigmoid, where

_BELL_PEAK = 1 / sqrt(2 * pi)
_TANH_GAIN = 2 * sqrt(2 / pi)  # (1 + tanh(z)) / 2 is sigmoid(2 z)

RateAndSlope = tuple[Vector, Vector]


@inline
def _silu(x: Vector) -> RateAndSlope:
    rate = sigmoid(x)
    return rate, rate * (1.0 - rate)


@inline
def _quick_gelu(x: Vector) -> RateAndSlope:
    rate = sigmoid(1.702 * x)
    return rate, 1.702 * rate * (1.0 - rate)


@inline
def _gelu(x: Vector) -> RateAndSlope:
    return normal_cdf(x), _BELL_PEAK * exp(-0.5 * x * x)


@inline
def _gelu_tanh(x: Vector) -> RateAndSlope:
    rate = sigmoid(_TANH_GAIN * x * (1.0 + 0.044715 * x * x))
    return rate, rate * (1.0 - rate) * _TANH_GAIN * (1.0 + 3 * 0.044715 * x * x)


@inline
def _relu(x: Vector) -> RateAndSlope:
    return where(x > 0.0, fill(1.0, FLOAT32), 0.0), fill(0.0, FLOAT32)


@inline
def _relu_squared(x: Vector) -> RateAndSlope:
    return maximum(x, 0.0), where(x > 0.0, fill(1.0, FLOAT32), 0.0)


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    pass_rate: Callable[[Vector], RateAndSlope] = field(repr=False)
    shift: float = 0.0
    default_limit: float = inf


ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("silu", _silu),
        Activation("gelu", _gelu),
        Activation("gelu_tanh", _gelu_tanh),
        Activation("relu", _relu),
        Activation("relu2", _relu_squared),
        Activation("clamped_swiglu", _quick_gelu, shift=1.0, default_limit=7.0),  # gpt-oss
    )
}


def check_activation(name: str, limit: float | None) -> float:
    """Check the options of an activation, and return the limit that is in force."""
    if name not in ACTIVATIONS:
        raise ValueError(f"activation is {name!r}; use one of {list(ACTIVATIONS)}")
    if limit is not None and not (isinstance(limit, Real) and limit > 0):
        raise ValueError(f"limit is {limit!r}; it must be a positive number, or None")
    return ACTIVATIONS[name].default_limit if limit is None else float(limit)
