"""The views and casts of a `QuantizedWeight` that are one too. None means that it must expand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .read_only import read_only

aten = torch.ops.aten


def _transpose(weight: Any, first: int = -2, second: int = -1) -> Tensor | None:
    is_last_two = {first % weight.dim(), second % weight.dim()} == {
        weight.dim() - 2,
        weight.dim() - 1,
    }
    return weight.replace(is_transposed=not weight.is_transposed) if is_last_two else None


def _permute(weight: Any, dims: list[int]) -> Tensor | None:
    return _transpose(weight) if [d % len(dims) for d in dims] in ([1, 0], [0, 2, 1]) else None


def _slice(weight: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Any:
    part, whole = slice(start, end, step), range(weight.shape[dim])
    if whole[part] == whole:
        return weight.replace()
    is_rows = dim % weight.dim() - weight.dim() == (-1 if weight.is_transposed else -2)
    can_cut = is_rows and weight._can_cut(whole[part], range(weight.stored.shape[-1]))
    return weight.cut(rows=part) if can_cut else None


def _select(weight: Any, dim: int, index: int) -> Tensor | None:
    if dim % weight.dim() or not -len(weight) <= index < len(weight):
        return None
    if weight.dim() == 3:
        return weight._expert(index)
    ids = torch.tensor(index % len(weight), device=weight.device)
    return None if weight.is_transposed else read_only(weight._rows(ids))


def _convert(weight: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    dtype = dtype or weight.dtype
    if device is not None and device.type == "meta":
        # Its layer saves codes under its name, which must not return as floats.
        if weight.on_unfreeze:
            return weight.mapped(lambda part: part.to(device)).replace(dtype=dtype)
        return torch.empty(weight.shape, dtype=dtype, device=device)
    is_kept = device in (None, weight.device) and dtype.is_floating_point and dtype.itemsize > 1
    return weight.replace(dtype=dtype) if is_kept else None


VIEWS: dict[Any, Callable[..., Tensor | None]] = {
    aten.detach.default: lambda weight: weight.replace(),
    aten.alias.default: lambda weight: weight.replace(),
    aten._to_copy.default: _convert,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.slice.Tensor: _slice,
    aten.select.int: _select,
}
