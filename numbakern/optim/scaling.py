"""Unscaling for GradScaler, which refuses to unscale float16 gradients: they would underflow.

The kernel does it in float32 as it reads them. Other gradients are left to the scaler, since
Lightning will not clip for an optimizer that unscales by itself.
"""

from typing import Any

import torch

from .options import Group


def has_float16_gradient(groups: list[Group]) -> bool:
    grads = (param.grad for group in groups for param in group["params"])
    return any(grad is not None and grad.dtype is torch.float16 for grad in grads)


def unscaling(optimizer: Any) -> float | None:
    """What to multiply this step's gradients by, or None if the scaler found an overflow."""
    if getattr(optimizer, "found_inf", False):
        return None
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else 1 / float(scale)


def forget(optimizer: Any) -> None:
    """After a step that raised, the scaler leaves these behind, and would compound the scale."""
    if vars(optimizer).pop("found_inf", None) is not None:
        vars(optimizer).pop("grad_scale", None)
