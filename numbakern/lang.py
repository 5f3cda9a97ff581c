"""The rule language: an optimizer from its update, written for one element in plain Python.

>>> import torch
>>> from numbakern import lang
>>> class Signum(lang.Optimizer):
...     def __init__(self, params, lr=0.1, beta=0.9, **options):
...         super().__init__(params, {"lr": lr, "beta": beta}, **options)
...
...     @staticmethod
...     def rule(p, g, state, h):
...         state.momentum = lang.lerp(g, state.momentum, h.beta)
...         return p - h.lr * lang.sign(state.momentum)
>>> weight = torch.ones(2)
>>> weight.grad = torch.tensor([3.0, -5.0])
>>> Signum([weight], max_grad_norm=1.0).step()
>>> weight
tensor([0.9000, 1.1000])
"""

from .optim.base import FusedOptimizer as Optimizer
from .optim.options import Options
from .optim.tracing.symbols import Symbol as Number
from .optim.tracing.trace import Hyperparameters, State
from .optim.tracing.words import (
    clip,
    lerp,
    maximum,
    minimum,
    multiply_add,
    sign,
    sqrt,
    where,
    without_denormals,
)

__all__ = [
    "Hyperparameters",
    "Number",
    "Optimizer",
    "Options",
    "State",
    "clip",
    "lerp",
    "maximum",
    "minimum",
    "multiply_add",
    "sign",
    "sqrt",
    "where",
    "without_denormals",
]
