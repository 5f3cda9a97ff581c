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
from typing import Any, NamedTuple

from ..codegen import (
    FLOAT32,
    LANES,
    Singles,
    absolute,
    exists,
    exp,
    fill,
    inline,
    load,
    maximum,
    minimum,
    multiply_add,
    normal_cdf,
    sigmoid,
    specialised,
    store,
    total,
    where,
)

_BELL_PEAK = 1 / sqrt(2 * pi)
_TANH_GAIN = 2 * sqrt(2 / pi)  # (1 + tanh(z)) / 2 is sigmoid(2 z)
TASK_CHANNELS = 2048


@inline
def _silu(x: Any) -> Any:
    rate = sigmoid(x)
    return rate, rate * (1.0 - rate)


@inline
def _quick_gelu(x: Any) -> Any:
    rate = sigmoid(1.702 * x)
    return rate, 1.702 * rate * (1.0 - rate)


@inline
def _gelu(x: Any) -> Any:
    return normal_cdf(x), _BELL_PEAK * exp(-0.5 * x * x)


@inline
def _gelu_tanh(x: Any) -> Any:
    rate = sigmoid(_TANH_GAIN * x * (1.0 + 0.044715 * x * x))
    return rate, rate * (1.0 - rate) * _TANH_GAIN * (1.0 + 3 * 0.044715 * x * x)


@inline
def _relu(x: Any) -> Any:
    return where(x > 0.0, fill(1.0, FLOAT32), 0.0), fill(0.0, FLOAT32)


@inline
def _relu_squared(x: Any) -> Any:
    return maximum(x, 0.0), where(x > 0.0, fill(1.0, FLOAT32), 0.0)


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    pass_rate: Callable[[Any], Any] = field(repr=False)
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


class ActivateJob(NamedTuple):
    gate: Singles  # [size], overwritten with the result
    up: Singles  # [size], or null
    size: int
    limit: float


@specialised
def activate_kernel(activation: Activation) -> Any:
    pass_rate, shift = activation.pass_rate, activation.shift

    def activate(job: ActivateJob, task: int) -> None:
        for i in range(task * TASK_CHANNELS, min((task + 1) * TASK_CHANNELS, job.size), LANES):
            gate = minimum(load(job.gate + i, job.size - i), job.limit)
            hidden = gate * pass_rate(gate)[0]
            if exists(job.up):
                up = load(job.up + i, job.size - i)
                hidden *= minimum(maximum(up, -job.limit), job.limit) + shift
            store(job.gate + i, hidden, job.size - i)

    return activate


class ActivateBackJob(NamedTuple):
    gate: Singles  # [slots, channels], overwritten with its gradient
    up: Singles  # the same, or null
    grad: Singles  # of the hidden values, before the routing weight
    grad_stride: int
    weights: Singles  # [slots] routing weights, overwritten with their gradient
    channels: int
    limit: float


@specialised
def activate_back_kernel(activation: Activation) -> Any:
    pass_rate, shift = activation.pass_rate, activation.shift

    def activate_back(job: ActivateBackJob, slot: int) -> None:
        weight, weight_grad = job.weights[slot], fill(0.0, FLOAT32)
        for k in range(0, job.channels, LANES):
            i, count = slot * job.channels + k, job.channels - k
            grad = load(job.grad + (slot * job.grad_stride + k), count)
            raw_gate = load(job.gate + i, count)
            gate = minimum(raw_gate, job.limit)
            rate, slope = pass_rate(gate)
            if exists(job.up):
                up = load(job.up + i, count)
                store(
                    job.up + i,
                    where(absolute(up) > job.limit, 0.0, grad * gate * rate * weight),
                    count,
                )
                grad *= minimum(maximum(up, -job.limit), job.limit) + shift
            weight_grad = multiply_add(grad, gate * rate, weight_grad)
            gate_grad = grad * multiply_add(gate, slope, rate) * weight
            store(job.gate + i, where(raw_gate > job.limit, 0.0, gate_grad), count)
        job.weights[slot] = total(weight_grad)

    return activate_back
