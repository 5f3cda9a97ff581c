"""Making int8 weights, and holding them in a module."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..runtime._compat import BUFFERS, needs_dispatcher
from ..runtime.tensors import FLOAT_DTYPES, is_plain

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


class Int8Module(nn.Module):
    """A module whose buffers are codes and scales, which keep their dtype under `.to(dtype)`.

    Scales of 1e-7 are common, and float16 would round them to zero or bfloat16 by 0.4%.
    """

    _if_blank = ""  # what to say at the first call, if the constructor's zeros are still there

    def _warn_if_blank(self, codes: Tensor, x: Tensor) -> None:
        """Callers first see that no compiler is tracing, which would guard on `_if_blank`."""
        if not is_plain(codes) or needs_dispatcher(x):
            return
        message, self._if_blank = self._if_blank, ""
        if not codes.select(-2, 0).any() and not codes.any():  # a loaded one is read no further
            warnings.warn(message, stacklevel=2)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self.__dict__[BUFFERS])
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self.__dict__[BUFFERS][name]
            if old is not None and new is not None and new.dtype != old.dtype:
                self.__dict__[BUFFERS][name] = old.to(new.device)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, buffer in self.__dict__[BUFFERS].items():
            loaded = state_dict.get(prefix + name)
            if buffer is None or not isinstance(loaded, Tensor) or loaded.dtype == buffer.dtype:
                continue
            if torch.int8 in (buffer.dtype, loaded.dtype):  # copying would truncate it in silence
                raise TypeError(
                    f"{prefix}{name} has dtype {loaded.dtype}, but this layer holds "
                    f"{buffer.dtype}; quantise float weights with from_float or from_module"
                )
            if loaded.dtype in FLOAT_DTYPES and loaded.shape == buffer.shape:
                self.__dict__[BUFFERS][name] = buffer.to(loaded.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args)
