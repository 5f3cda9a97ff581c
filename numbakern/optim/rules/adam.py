"""Adam and AdamW."""

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...lang import (
    Hyperparameters,
    Number,
    Optimizer,
    Options,
    State,
    maximum,
    multiply_add,
    sqrt,
    where,
    without_denormals,
)
from ..foreign import refuse_foreign_arguments
from ..tracing.trace import optional
from .decay import decayed


def flushed(moment: Number, h: Hyperparameters) -> Number:
    """A denormal moment changes nothing, if eps is far above its root of 1e-19."""
    return without_denormals(moment, h.eps >= 1e-12)


def adam(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    beta1, beta2 = h.betas
    decay, is_decoupled = optional(h, "weight_decay"), optional(h, "decoupled_weight_decay")
    g = decayed(g, p, where(is_decoupled, 0.0, decay))
    p = p * where(is_decoupled, 1 - h.lr * decay, 1.0)

    m = multiply_add(beta1, state.exp_avg, (1 - beta1) * g)
    v = multiply_add(beta2, state.exp_avg_sq, (1 - beta2) * g * g)
    state.exp_avg, state.exp_avg_sq = flushed(m, h), flushed(v, h)
    if optional(h, "amsgrad"):
        v = maximum(state.max_exp_avg_sq, v)
        state.max_exp_avg_sq = flushed(v, h)

    step_size, v_correction = h.lr / (1 - beta1**state.step), 1 / sqrt(1 - beta2**state.step)
    return multiply_add(-step_size, m / multiply_add(sqrt(v), v_correction, h.eps), p)


class FusedAdam(Optimizer, torch.optim.Adam):
    """`torch.optim.Adam`, in one pass over memory. Weight decay is torch's: added to the gradient.

    `fused` and `foreach` are accepted and change nothing. Every fused optimizer also takes:

    Args:
        max_grad_norm: clip by the norm of all gradients, which are read once more and not written.
        skip_nonfinite: skip a step whose gradients hold inf or NaN.
        master_weights: train 16-bit parameters in float32, with float32 moments.
        stochastic_rounding: round bfloat16 parameters and moments without bias.
        state_dtype: the moments' dtype: int8 (in blocks), bfloat16, float32 or float64.
        ema_decay: keep a moving average of the weights, for `averaged()`.
        seed: of the rounding noise. Each optimizer draws its own from it, at its first step.
        shard_group: the process group whose ranks each hold some of the parameters. That of ZeRO
            or FSDP is found without it.

    >>> weight = torch.nn.Parameter(torch.ones(3))
    >>> optimizer = FusedAdam([weight], lr=0.1)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> weight.data
    tensor([0.9000, 0.9000, 0.9000])
    """

    rule, fallback = staticmethod(adam), torch.optim.Adam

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


class FusedAdamW(Optimizer, torch.optim.AdamW):
    """`torch.optim.AdamW`, in one pass over memory, with the options of `FusedAdam`."""

    rule, fallback = staticmethod(adam), torch.optim.AdamW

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
