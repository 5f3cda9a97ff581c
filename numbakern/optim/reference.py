"""The optimizers' specification: torch's own update in float64, rounded on store."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class Reference:
    """Steps float64 copies of `params`, and rounds them as the originals are kept."""

    def __init__(
        self,
        kind: Callable[..., torch.optim.Optimizer],
        params: Sequence[Tensor],
        moment_dtype: torch.dtype | None = None,
        **hyperparameters: Any,
    ) -> None:
        self._originals, self._moment_dtype = params, moment_dtype
        self.params = [param.detach().to(torch.float64, copy=True) for param in params]
        self.optimizer = kind(self.params, **hyperparameters | {"foreach": False})

    def step(self) -> None:
        """One step with the gradients that the original parameters have now."""
        for param, original in zip(self.params, self._originals, strict=True):
            param.grad = (
                None if original.grad is None else original.grad.to(torch.float64, copy=True)
            )
        self.optimizer.step()
        for param, original in zip(self.params, self._originals, strict=True):
            param.copy_(param.to(original.dtype))
            usual = torch.float32 if original.dtype is torch.float16 else original.dtype
            for key, moment in self.optimizer.state.get(param, {}).items():
                if key != "step":
                    moment.copy_(moment.to(self._moment_dtype or usual))
