"""Stochastic gradient descent, with momentum."""

from typing import NamedTuple, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...codegen import Vector, inline, multiply_add
from ..base import FusedOptimizer
from ..options import Options
from ..rule import Group, Progress, Rule, Updated


class Hyperparameters(NamedTuple):
    lr: float
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool
    flush: bool = True


def _read(group: Group) -> Hyperparameters:
    lr, momentum, dampening, decay = (
        float(group[name]) for name in ("lr", "momentum", "dampening", "weight_decay")
    )
    return Hyperparameters(lr, momentum, dampening, decay, bool(group.get("nesterov")))


def _moments(group: Group) -> tuple[str, ...]:
    return ("momentum_buffer",) if group["momentum"] else ()


@inline
def _gradient_share(h: Hyperparameters, at: Progress) -> float:
    return 1.0 if at.is_new or not at.moments else 1 - h.dampening  # torch starts at the gradient


@inline
def _sgd(
    p: Vector, g: Vector, velocity: Vector, _: Vector, __: Vector, h: Hyperparameters, share: float
) -> Updated:
    velocity = multiply_add(h.momentum, velocity, share * g)
    direction = multiply_add(h.momentum, velocity, g) if h.nesterov else velocity
    return multiply_add(-h.lr, direction, p), velocity, _, __


SGD = Rule("SGD", Hyperparameters, _read, _moments, _gradient_share, _sgd, counts_steps=False)


class FusedSGD(FusedOptimizer, torch.optim.SGD):
    """`torch.optim.SGD`, in one pass over memory, with the options of `FusedAdam`."""

    _rule, _torch_class = SGD, torch.optim.SGD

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
