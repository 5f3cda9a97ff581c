"""Lion (Chen et al., 2023), in the public rule language alone."""

from typing import Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ...lang import (
    Hyperparameters,
    Number,
    Optimizer,
    Options,
    State,
    lerp,
    sign,
    without_denormals,
)


class FusedLion(Optimizer):
    """Moves each weight by `lr`, along the sign of its momentum, with the options of `FusedAdam`.

    Weight decay is decoupled.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        **options: Unpack[Options],
    ) -> None:
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{name} is {value}; use a number of at least 0")
        if len(betas) != 2 or not all(0 <= beta <= 1 for beta in betas):
            raise ValueError(f"betas is {betas}; use two numbers from 0 to 1")
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, defaults, **options)

    @staticmethod
    def rule(p: Number, g: Number, state: State, h: Hyperparameters) -> Number:
        beta1, beta2 = h.betas
        direction = sign(lerp(state.exp_avg, g, 1 - beta1))
        state.exp_avg = without_denormals(lerp(state.exp_avg, g, 1 - beta2))
        return p * (1 - h.lr * h.weight_decay) - h.lr * direction
