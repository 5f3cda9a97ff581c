"""Adagrad."""

from typing import NamedTuple, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...codegen import Vector, inline, multiply_add, sqrt
from ..base import FusedOptimizer
from ..options import Options
from ..rule import Group, Progress, Rule, Updated
from ..state.layout import replacements, suits_kernel


class Hyperparameters(NamedTuple):
    lr: float
    lr_decay: float
    eps: float
    weight_decay: float
    flush: bool  # the sum never decays


def _read(group: Group) -> Hyperparameters:
    names = ("lr", "lr_decay", "eps", "weight_decay")
    return Hyperparameters(flush=False, **{name: float(group[name]) for name in names})


@inline
def _step_size(h: Hyperparameters, at: Progress) -> float:
    return h.lr / (1 + (at.step - 1) * h.lr_decay)


@inline
def _adagrad(
    p: Vector,
    g: Vector,
    squares: Vector,
    _: Vector,
    __: Vector,
    h: Hyperparameters,
    step_size: float,
) -> Updated:
    squares = multiply_add(g, g, squares)
    return multiply_add(-step_size, g / (sqrt(squares) + h.eps), p), squares, _, __


ADAGRAD = Rule(
    "Adagrad",
    Hyperparameters,
    _read,
    lambda _: ("sum",),
    _step_size,
    _adagrad,
    "initial_accumulator_value",
)


class FusedAdagrad(FusedOptimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, in one pass over memory, with the options of `FusedAdam`."""

    _rule, _torch_class = ADAGRAD, torch.optim.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        flags = {"maximize": maximize, "differentiable": differentiable}
        super().__init__(
            params, lr, lr_decay, weight_decay, initial_accumulator_value, eps, **flags, **options
        )
        # torch makes Adagrad's state at once, in the parameter's dtype. Make it again in ours.
        for group in self.param_groups:
            for param in filter(suits_kernel, group["params"]):
                self.state[param] = replacements(
                    ADAGRAD, group, param, {}, initial_accumulator_value
                )
