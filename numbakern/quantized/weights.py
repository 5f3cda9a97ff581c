"""The weight format: int8 codes, and one scale for each output row."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from ..runtime.tensors import FLOAT_DTYPES, check, tagged
from .products import Matrices

MAX_CHANNELS = 1 << 24  # one token's scratch memory stays under 256 MB
_QUANTISE_ELEMENTS = 1 << 18  # at a time, so that the float32 temporaries stay in the cache


def quantize(weight: Tensor, name: str = "weight") -> tuple[Tensor, Tensor]:
    """Codes [..., N, K] and float32 scales [..., N] of a float weight, by gpt-fast's rule."""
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
    step = max(_QUANTISE_ELEMENTS // channels, 1)
    for index, matrix in enumerate(weight.detach().reshape(-1, rows, channels)):
        for start in range(0, rows, step):
            part = matrix[start : start + step].to("cpu", torch.float32, copy=True)
            scale = (part.abs().amax(1) / 127.5).clamp_(min=torch.finfo(torch.float32).eps)
            part.div_(scale[:, None]).round_().clamp_(-128, 127)
            codes.view(-1, rows, channels)[index, start : start + step] = part
            scales.view(-1, rows)[index, start : start + step] = scale
    if not scales.isfinite().all():
        raise ValueError(f"{name} holds inf or NaN, which int8 cannot; repair the weights first")
    return codes, scales


def is_int8(activation_dtype: torch.dtype | None) -> bool:
    if activation_dtype is not None and activation_dtype is not torch.int8:
        raise ValueError(f"activation_dtype is {activation_dtype!r}; use None or torch.int8")
    return activation_dtype is not None


def _check_rows(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], shape: Any) -> Any:
    """Check a tensor that is read in place, and return its strides."""
    check(name, tensor, dtypes)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")
    strides = tensor.stride()
    if (strides[-1] != 1 and shape[-1] != 1) or tensor.is_neg():
        raise ValueError(
            f"{name} is read in place, so its rows must lie in memory as they are; "
            f"store {name}.resolve_neg().contiguous()"
        )
    return strides


def matrices(
    names: tuple[str, str, str],
    codes: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
) -> Matrices:
    """Check codes of `shape`, [N, K] or [E, N, K], and describe them to the kernels."""
    strides = _check_rows(names[0], codes, (torch.int8,), shape)
    scales_stride = _check_rows(names[1], scales, FLOAT_DTYPES, shape[:-1])[0]
    bias_stride = 0 if bias is None else _check_rows(names[2], bias, FLOAT_DTYPES, shape[:-1])[0]
    return Matrices(
        codes.data_ptr(),
        strides[0],
        strides[-2],
        tagged(scales),
        scales_stride,
        tagged(bias),
        bias_stride,
    )


class Int8Module(nn.Module):
    """A module whose buffers are codes and scales, which keep their dtype under `.to(dtype)`.

    Scales of 1e-7 are common, and float16 would round them to zero or bfloat16 by 0.4%.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for name, old in before.items():
            new = self._buffers[name]
            if old is not None and new is not None and new.dtype != old.dtype:
                self._buffers[name] = old.to(new.device)
        return self

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name, buffer in self._buffers.items():
            loaded = state_dict.get(prefix + name)
            if buffer is None or not isinstance(loaded, Tensor) or loaded.dtype == buffer.dtype:
                continue
            if torch.int8 in (buffer.dtype, loaded.dtype):  # copying would truncate it in silence
                raise TypeError(
                    f"{prefix}{name} has dtype {loaded.dtype}, but this layer holds "
                    f"{buffer.dtype}; quantise float weights with from_float or from_module"
                )
            if loaded.dtype in FLOAT_DTYPES and loaded.shape == buffer.shape:
                self._buffers[name] = buffer.to(loaded.dtype)
        super()._load_from_state_dict(state_dict, prefix, *args)
