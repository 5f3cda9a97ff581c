"""Errors for arguments that belong to apex's and DeepSpeed's optimizers of the same name."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

Arguments = ParamSpec("Arguments")

_DECAY = (
    "weight decay follows torch here: use FusedAdamW for True (decoupled, their default) "
    "and FusedAdam for False"
)
_EQUIVALENTS = {
    "adam_w_mode": _DECAY,
    "adamw_mode": _DECAY,
    "bias_correction": "bias correction is always on here, so leave it out",
    "set_grad_none": "use zero_grad(set_to_none=...)",
    "model_params": "it is called params here",
    "fp32_optimizer_states": "use state_dtype=torch.float32",
}


def refuse_foreign_arguments(constructor: Callable[Arguments, None]) -> Callable[Arguments, None]:
    @wraps(constructor)
    def checked(*args: Any, **kwargs: Any) -> None:
        for name in kwargs.keys() & _EQUIVALENTS.keys():
            raise TypeError(f"{name} is an argument of apex and DeepSpeed; {_EQUIVALENTS[name]}")
        if len(args) > 3 and isinstance(args[3], bool):
            raise TypeError(
                "the third argument is betas, as in torch, not apex's and DeepSpeed's "
                "bias_correction; pass (params, lr, betas, eps, weight_decay), to FusedAdamW for "
                "their decoupled decay"
            )
        constructor(*args, **kwargs)

    return checked
