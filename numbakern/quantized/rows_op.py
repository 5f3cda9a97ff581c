"""Looking up rows of a quantised matrix, as a torch operator."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..runtime import operators
from ..runtime.prepared import Prepared
from ..runtime.tensors import FLOAT_DTYPES, check, contiguous
from ..runtime.views import flat
from .kernels.expand import expand_kernel
from .loops import look_up
from .planning import viewed
from .stored import Stored, check_stored, format_named


@Prepared
def _prepared(inputs: Any, tensors: Any, format: str, dtype: torch.dtype) -> Callable[..., Tensor]:
    (ids,), (codes, scales) = inputs, tensors
    check("indices", ids, (torch.int64, torch.int32))
    weights = Stored(format_named(format), (codes,), (scales,))
    if len(shape := weights.shape) not in (2, 3) or 0 in shape or dtype not in FLOAT_DTYPES:
        raise ValueError(f"cannot read weights of shape {list(shape)} as {dtype}")
    check_stored(("weight", "scales", "bias"), weights, shape)
    rows, out_shape = prod(shape[:-1]), (*ids.shape, shape[-1])
    views, expand = viewed(weights), expand_kernel(weights.format).address

    def run(ids: Tensor) -> Tensor:
        ids, out = contiguous(ids.long()), ids.new_empty(*out_shape, dtype=dtype)
        if out.numel() and (place := look_up(flat(ids), views, expand, flat(out))):
            raise IndexError(f"index {int(ids.flatten()[place - 1])} is outside the {rows} rows")
        return out

    return run


def _rows(ids: Tensor, codes: Tensor, scales: Any, format: str, dtype: torch.dtype) -> Tensor:
    return _prepared((ids,), (codes, scales), format, dtype)


def _fake(ids: Tensor, codes: Tensor, _: Any, format: str, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, format_named(format).channels(codes.shape[-1])), dtype=dtype)


_ROWS = operators.define(
    "dequantize_rows(Tensor indices, Tensor weight, Tensor? scales, str format, ScalarType dtype)"
    " -> Tensor",
    _rows,
    _fake,
)


def rows(ids: Tensor, codes: Tensor, scales: Any, format: str, dtype: torch.dtype) -> Tensor:
    """The rows `ids` [...] as floats [..., K]. A stack's rows are numbered through."""
    return (_ROWS if operators.is_watched(ids) else _rows)(ids, codes, scales, format, dtype)
