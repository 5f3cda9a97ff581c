"""The torch functions that run on a `QuantizedWeight`'s kernels. None means that it must expand."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_EQUATION = re.compile(r"([\w.]+),([\w.]+)->([\w.]+)")


def _is_product(x: Any, weight: Any) -> bool:
    """Whether `weight` is one quantised matrix, and `x` an ordinary tensor that it can meet."""
    return (
        hasattr(weight, "stored")
        and len(weight.stored.shape) == 2
        and isinstance(x, Tensor)
        and not hasattr(x, "stored")
        and x.dtype is not torch.float64
    )


def _into(out: Tensor | None, result: Tensor | None) -> Tensor | None:
    return result if out is None or result is None else out.resize_(result.shape).copy_(result)


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    if not _is_product(input, weight):
        return None
    return weight._times(input, bias, not weight.is_transposed)


def _matmul(input: Any, other: Any, *, out: Tensor | None = None) -> Tensor | None:
    if _is_product(input, other):
        return _into(out, other._times(input, None, other.is_transposed))
    if not _is_product(other, input):
        return None
    y = input._times(other.mT if other.dim() > 1 else other, None, not input.is_transposed)
    return _into(out, y.mT if other.dim() > 1 else y)


def _mm(input: Any, mat2: Any, *more: Any, out: Tensor | None = None, **rest: Any) -> Tensor | None:
    is_plain = not more and not rest and input.dim() == mat2.dim() == 2
    return _matmul(input, mat2, out=out) if is_plain else None


def _addmm(
    input: Any, mat1: Any, mat2: Any, *more: Any, beta: Any = 1, alpha: Any = 1, **rest: Any
) -> Tensor | None:
    out = rest.pop("out", None)
    if (product := _mm(mat1, mat2, *more, **rest)) is None:
        return None
    scaled = product if alpha == 1 else product * alpha
    return _into(out, scaled.add(input, alpha=beta).to(product.dtype) if beta else scaled)


def _addmm_(input: Any, *args: Any, **options: Any) -> Tensor | None:
    return None if (result := _addmm(input, *args, **options)) is None else input.copy_(result)


def _einsum(equation: Any, *operands: Any) -> Tensor | None:
    """Of two operands, where one of the weight's sizes is summed over and the other is new."""
    match = isinstance(equation, str) and _EQUATION.fullmatch(equation.replace(" ", ""))
    if not match or len(operands) != 2:
        return None
    order = 1 if hasattr(operands[1], "stored") else -1
    (x, weight), (theirs, own) = operands[::order], match.group(1, 2)[::order]
    if not _is_product(x, weight) or len(own) != 2:
        return None
    summed, new, weight = (
        (own[0], own[1], weight) if own[0] in theirs else (own[1], own[0], weight.T)
    )
    if theirs.count(summed) != 1 or summed in match[3] or new in theirs:
        return None
    kept = theirs.replace(summed, "")
    y = torch.einsum(f"{theirs}->{kept}{summed}", x) @ weight
    return torch.einsum(f"{kept}{new}->{match[3]}", y)


def _embedding(
    input: Any, weight: Any, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any
) -> Any:
    is_plain = _is_product(input, weight) and not weight.is_transposed and max_norm is None
    return weight._rows(input) if is_plain else None


def _index_select(input: Any, dim: Any, index: Any, *, out: Tensor | None = None) -> Tensor | None:
    return _into(out, _embedding(index, input)) if dim in (0, -2) and index.dim() == 1 else None


def _getitem(weight: Any, index: Any) -> Tensor | None:
    is_rows = isinstance(index, Tensor) and index.dtype in (torch.int64, torch.int32)
    return _embedding(index + (index < 0) * len(weight), weight) if is_rows else None


PRODUCTS: dict[Any, Callable[..., Tensor | None]] = {
    functional.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), _mm),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    Tensor.addmm_: _addmm_,
    torch.einsum: _einsum,
    functional.embedding: _embedding,
    **dict.fromkeys((torch.index_select, Tensor.index_select), _index_select),
    Tensor.__getitem__: _getitem,
}
