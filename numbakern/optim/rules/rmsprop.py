"""RMSprop, in the public rule language alone."""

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
    lerp,
    multiply_add,
    sqrt,
    where,
    without_denormals,
)


class FusedRMSprop(Optimizer, torch.optim.RMSprop):
    """`torch.optim.RMSprop`, in one pass over memory, with the options of `FusedAdam`."""

    fallback = torch.optim.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        flags = {"capturable": capturable, "maximize": maximize, "differentiable": differentiable}
        super().__init__(
            params, lr, alpha, eps, weight_decay, momentum, centered, **flags, **options
        )

    @staticmethod
    def rule(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
        g = where(h.weight_decay != 0, multiply_add(p, h.weight_decay, g), g)
        can_flush = h.eps >= 1e-12  # far above the root of a denormal, 1e-19
        variance = multiply_add(h.alpha, state.square_avg, (1 - h.alpha) * g * g)
        state.square_avg = without_denormals(variance, can_flush)
        if h.centered:
            if h.state_dtype in (torch.int8, torch.bfloat16):
                raise ValueError(
                    "centered=True takes the root of a difference of two moments, which rounding "
                    f"to {h.state_dtype} can make negative; leave out state_dtype"
                )
            mean = lerp(state.grad_avg, g, 1 - h.alpha)
            state.grad_avg = without_denormals(mean, can_flush)
            variance = multiply_add(-mean, mean, variance)
        direction = g / (sqrt(variance) + h.eps)
        if h.momentum > 0:
            direction = multiply_add(h.momentum, state.momentum_buffer, direction)
            state.momentum_buffer = without_denormals(direction)
        return multiply_add(-h.lr, direction, p)
