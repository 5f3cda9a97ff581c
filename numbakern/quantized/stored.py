"""Weights as they lie in memory: and their checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.tensors import FLOAT_DTYPES, check
from .formats import WEIGHT_FORMATS, WeightFormat
from .formats.record import Apart

MAX_CHANNELS = 1 << 24  # one token's scratch memory stays under 256 MB


def format_named(name: str) -> WeightFormat:
    if name not in WEIGHT_FORMATS:
        raise ValueError(f"the weight format is {name!r}; use one of {list(WEIGHT_FORMATS)}")
    return WEIGHT_FORMATS[name]


class Stored(NamedTuple):
    """One matrix, or one for each expert: stacked in one tensor, or each in a tensor of its own."""

    format: WeightFormat
    codes: tuple[Tensor, ...]
    scales: tuple[Tensor | None, ...] = (None,)  # as many as `codes`
    bias: Tensor | None = None  # always stacked

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weights that it stands for: [N, K] or [E, N, K]."""
        *sizes, stored = self.codes[0].shape or (0,)
        apart = [len(self.codes)] if len(self.codes) > 1 else []
        return (*apart, *sizes, self.format.channels(stored))


def check_rows(name: str, tensor: Any, dtypes: tuple[torch.dtype, ...], shape: Any) -> None:
    check(name, tensor, dtypes)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")
    if (tensor.stride(-1) != 1 and shape[-1] != 1) or tensor.is_neg():
        raise ValueError(
            f"{name} is read in place, so its rows must lie in memory as they are; "
            f"store {name}.resolve_neg().contiguous()"
        )


def _check_parts(name: str, parts: Sequence[Any], dtypes: Any, shape: tuple[int, ...]) -> None:
    for part in parts:
        check_rows(name, part, dtypes, shape[1:] if len(parts) > 1 else shape)
        if (part.dtype, part.stride()) != (parts[0].dtype, parts[0].stride()):
            raise ValueError(f"the experts of {name} differ in dtype or strides; store them alike")


def check_stored(names: tuple[str, str, str], weights: Stored, shape: Sequence[int]) -> None:
    """`names` are of the codes, scales and bias, and `shape` is what they must stand for."""
    format, codes, scales, bias = weights
    *experts, rows, channels = shape
    if channels % format.block:
        raise ValueError(
            f"{names[0]} is {format}, so its width must be a multiple of {format.block}"
        )
    if len(scales) != len(codes) or (len(codes) > 1 and experts != [len(codes)]):
        raise ValueError(f"{names[0]} has {len(codes)} parts, which does not suit {list(shape)}")
    _check_parts(names[0], codes, (format.dtype,), (*experts, rows, format.stored(channels)))
    if isinstance(format.scale, Apart):
        dtypes = (torch.uint8,) if format.scale.is_exponent else FLOAT_DTYPES
        _check_parts(names[1], scales, dtypes, (*experts, *format.scales_shape(rows, channels)))
    elif any(part is not None for part in scales):
        raise ValueError(
            f"{names[0]} is {format}, which holds its own scales; pass None as {names[1]}"
        )
    if bias is not None:
        check_rows(names[2], bias, FLOAT_DTYPES, (*experts, rows))
