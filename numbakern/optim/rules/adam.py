"""Adam and AdamW."""

from math import sqrt as scalar_sqrt
from typing import NamedTuple, Unpack

import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...codegen import Vector, inline, maximum, multiply_add, sqrt
from ..base import FusedOptimizer
from ..foreign import refuse_foreign_arguments
from ..options import Options
from ..rule import Group, Progress, Rule, Updated


class Hyperparameters(NamedTuple):
    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    shrink: float  # decoupled decay
    flush: bool


Constants = tuple[float, float, bool]


@register_jitable(fastmath=False)
def hyperparameters(
    lr: float, beta1: float, beta2: float, eps: float, decay: float, decoupled: bool
) -> Hyperparameters:
    return Hyperparameters(
        lr=float(lr),
        beta1=float(beta1),
        beta2=float(beta2),
        eps=float(eps),
        weight_decay=0.0 if decoupled else float(decay),
        shrink=1 - lr * decay if decoupled else 1.0,
        flush=eps >= 1e-12,  # a denormal moment changes nothing, far below eps with its root 1e-19
    )


def _read(group: Group) -> Hyperparameters:
    beta1, beta2 = map(float, group["betas"])
    lr, eps, decay = float(group["lr"]), float(group["eps"]), float(group["weight_decay"])
    return hyperparameters(lr, beta1, beta2, eps, decay, bool(group.get("decoupled_weight_decay")))


def _moments(group: Group) -> tuple[str, ...]:
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group.get("amsgrad") else 2]


@inline
def adam_constants(h: Hyperparameters, at: Progress) -> Constants:
    step_size, v_correction = h.lr / (1 - h.beta1**at.step), 1 / scalar_sqrt(1 - h.beta2**at.step)
    return step_size, v_correction, at.moments == 3


@inline
def adam(
    p: Vector,
    g: Vector,
    m: Vector,
    v: Vector,
    v_max: Vector,
    h: Hyperparameters,
    constants: Constants,
) -> Updated:
    step_size, v_correction, amsgrad = constants
    m = multiply_add(h.beta1, m, (1 - h.beta1) * g)
    v = multiply_add(h.beta2, v, (1 - h.beta2) * g * g)
    v_max = maximum(v_max, v) if amsgrad else v
    direction = m / multiply_add(sqrt(v_max), v_correction, h.eps)
    return multiply_add(-step_size, direction, p * h.shrink), m, v, v_max


ADAM = Rule("Adam", Hyperparameters, _read, _moments, adam_constants, adam, takes_sparse=False)


class FusedAdam(FusedOptimizer, torch.optim.Adam):
    """`torch.optim.Adam`, in one pass over memory. Weight decay is torch's: added to the gradient.

    `fused` and `foreach` are accepted and change nothing. Every fused optimizer also takes:

    Args:
        max_grad_norm: clip by the norm of all gradients, which are read once more and not written.
        skip_nonfinite: skip a step whose gradients hold inf or NaN.
        master_weights: train 16-bit parameters in float32, with float32 moments.
        stochastic_rounding: round bfloat16 parameters and moments without bias.
        state_dtype: the moments' dtype: bfloat16, float32 or float64.
        seed: of the rounding noise.
        shard_group: the process group whose ranks each hold some of the parameters, as in ZeRO.

    >>> weight = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = FusedAdam([weight], lr=0.1)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.data
    tensor([0.9000, 0.9000, 0.9000])
    """

    _rule, _torch_class = ADAM, torch.optim.Adam

    @refuse_foreign_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            decoupled_weight_decay=decoupled_weight_decay,
            **options,
        )


class FusedAdamW(FusedOptimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, in one pass over memory, with the options of `FusedAdam`."""

    _rule, _torch_class = ADAM, torch.optim.AdamW

    @refuse_foreign_arguments
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        flags = {"maximize": maximize, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **flags, **options)
