"""Adam for embeddings: only the rows that were looked up move, and only their moments decay."""

from typing import Unpack

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...lang import Hyperparameters, Number, Optimizer, Options, State, lerp, multiply_add, sqrt
from ..tracing.trace import optional
from .adam import adam, flushed
from .decay import refuse_sparse_decay


def sparse_adam(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    """Unlike in Adam, `eps` is added before the second moment's bias is corrected."""
    refuse_sparse_decay(h)
    beta1, beta2 = h.betas
    m, v = lerp(state.exp_avg, g, 1 - beta1), lerp(state.exp_avg_sq, g * g, 1 - beta2)
    state.exp_avg, state.exp_avg_sq = flushed(m, h), flushed(v, h)
    step_size = h.lr * sqrt(1 - beta2**state.step) / (1 - beta1**state.step)
    return multiply_add(-step_size, m / (sqrt(v) + h.eps), p)


def _dense(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    if optional(h, "amsgrad"):
        raise ValueError("FusedSparseAdam has no amsgrad; use FusedAdam for those parameters")
    return adam(p, g, state, h)


class FusedSparseAdam(Optimizer, torch.optim.SparseAdam):
    """`torch.optim.SparseAdam`, with the options of `FusedAdam`.

    A parameter with a dense gradient follows `torch.optim.Adam`, so one optimizer serves a whole
    model. A group of those may also have `weight_decay` and `decoupled_weight_decay`.

    >>> table = torch.nn.Embedding.from_pretrained(torch.ones(3, 1), freeze=False, sparse=True)
    >>> table(torch.tensor([2, 0, 2])).sum().backward()
    >>> FusedSparseAdam(table.parameters(), lr=0.1).step()
    >>> table.weight.data.flatten()
    tensor([0.9000, 1.0000, 0.9000])
    """

    rule, sparse_rule = staticmethod(_dense), staticmethod(sparse_adam)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, lr, betas, eps, maximize, **options)
