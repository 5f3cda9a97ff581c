"""Stochastic gradient descent, with momentum."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...lang import (
    Hyperparameters,
    Number,
    Optimizer,
    Options,
    State,
    multiply_add,
    where,
    without_denormals,
)
from ..tracing.trace import is_new, optional
from .decay import decayed, refuse_sparse_decay


def sgd(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    g = decayed(g, p, h.weight_decay)
    if h.momentum:
        share = where(is_new(state), 1.0, 1 - h.dampening)  # torch starts at the gradient
        velocity = multiply_add(h.momentum, state.momentum_buffer, share * g)
        state.momentum_buffer = without_denormals(velocity)
        g = where(optional(h, "nesterov"), multiply_add(h.momentum, velocity, g), velocity)
    return multiply_add(-h.lr, g, p)


def sparse_sgd(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    refuse_sparse_decay(h)
    return sgd(p, g, state, h)


class FusedSGD(Optimizer, torch.optim.SGD):
    """`torch.optim.SGD`, in one pass over memory, with the options of `FusedAdam`."""

    rule, sparse_rule = staticmethod(sgd), staticmethod(sparse_sgd)
    fallback = torch.optim.SGD
    _traits: ClassVar[dict[str, Any]] = {"counts_steps": False, "moves_idle_rows": True}

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        flags = {"maximize": maximize, "differentiable": differentiable}
        super().__init__(
            params, lr, momentum, dampening, weight_decay, nesterov, **flags, **options
        )
