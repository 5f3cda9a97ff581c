"""Adagrad."""

from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...lang import Hyperparameters, Number, Optimizer, Options, State, multiply_add, sqrt
from ..state.layout import replacements, suits_kernel
from .decay import decayed, refuse_sparse_decay


def _step(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    state.sum = multiply_add(g, g, state.sum)
    step_size = h.lr / (1 + (state.step - 1) * h.lr_decay)
    return multiply_add(-step_size, g / (sqrt(state.sum) + h.eps), p)


def adagrad(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    return _step(p, decayed(g, p, h.weight_decay), state, h)


def sparse_adagrad(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    refuse_sparse_decay(h)
    return _step(p, g, state, h)


class FusedAdagrad(Optimizer, torch.optim.Adagrad):
    """`torch.optim.Adagrad`, in one pass over memory, with the options of `FusedAdam`."""

    rule, sparse_rule = staticmethod(adagrad), staticmethod(sparse_adagrad)
    fallback = torch.optim.Adagrad
    _traits: ClassVar[dict[str, Any]] = {"start_key": "initial_accumulator_value"}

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
            update, unaveraged = self._rule.update(group), group | {"ema_decay": None}
            for param in filter(suits_kernel, group["params"]):
                self.state[param] = replacements(
                    update, True, unaveraged, param, {}, initial_accumulator_value
                )
