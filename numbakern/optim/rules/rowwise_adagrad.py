"""Adagrad with one sum for each row, as FBGEMM's EXACT_ROWWISE_ADAGRAD defines it."""

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...lang import Hyperparameters, Number, Optimizer, Options, State, multiply_add, sqrt
from ..tracing.trace import row_mean
from .decay import decayed


def rowwise_adagrad(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
    g = decayed(g, p, h.weight_decay)
    state.row_sum += row_mean(state, g * g)
    return multiply_add(-h.lr / (sqrt(state.row_sum) + h.eps), g, p)


class FusedRowwiseAdagrad(Optimizer):
    """Adagrad whose state is one float for each row: the sum of its mean squared gradients.

    A row is an index of the first dimension, so on a vector this is plain Adagrad. Gradients may be
    sparse or dense. Weight decay is added to the gradient of the rows that have one, as in FBGEMM's
    L2 mode. It has the options of `FusedAdam`, and its sums stay in float under any `state_dtype`.
    """

    rule = sparse_rule = staticmethod(rowwise_adagrad)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in defaults.items():
            if not value >= 0:
                raise ValueError(f"{name} is {value}; use a number of at least 0")
        super().__init__(params, defaults | {"maximize": maximize}, **options)
