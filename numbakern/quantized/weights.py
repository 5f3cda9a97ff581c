"""Making int8 weights."""

import torch
from torch import Tensor

QUANTISE_ELEMENTS = 1 << 18  # at a time, so that the float32 temporaries stay in the cache


def quantize(weight: Tensor, name: str = "weight", step: float = 1.0) -> tuple[Tensor, Tensor]:
    """Codes [..., N, K] and float32 scales [..., N] of a float weight, by gpt-fast's rule.

    `step` makes the scales that many times as large as they need be.
    """
    if not isinstance(weight, Tensor) or not weight.is_floating_point() or weight.dim() < 2:
        raise TypeError(f"{name} must be a float tensor of two or three dimensions")
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device; load it before quantising")
    if weight.itemsize < 2:
        raise TypeError(f"{name} is already quantised as {weight.dtype}; use the float weights")
    rows, channels = weight.shape[-2:]
    codes = torch.empty(weight.shape, dtype=torch.int8, device="cpu")
    scales = torch.empty(weight.shape[:-1], dtype=torch.float32, device="cpu")
    if not weight.numel():
        raise ValueError(f"{name} has shape {list(weight.shape)}; every size must be at least 1")
    height = max(QUANTISE_ELEMENTS // channels, 1)
    for index, matrix in enumerate(weight.detach().reshape(-1, rows, channels)):
        for start in range(0, rows, height):
            part = matrix[start : start + height].to("cpu", torch.float32, copy=True)
            scale = (part.abs().amax(1) / (127.5 / step)).clamp_(min=torch.finfo(torch.float32).eps)
            part.div_(scale[:, None]).round_().clamp_(-128, 127)
            codes.view(-1, rows, channels)[index, start : start + height] = part
            scales.view(-1, rows)[index, start : start + height] = scale
    if not scales.isfinite().all():
        raise ValueError(f"{name} holds inf or NaN, which int8 cannot; repair the weights first")
    return codes, scales


def is_int8(activation_dtype: torch.dtype | None, default: bool = False) -> bool:
    """Whether activations are rounded to 8 bits. If not, they keep 16 or more."""
    if activation_dtype is None:
        return default
    if activation_dtype is not torch.int8 and activation_dtype is not torch.int16:
        raise ValueError(
            f"activation_dtype is {activation_dtype!r}; use None, torch.int8 or torch.int16"
        )
    return activation_dtype is torch.int8
