"""A sparse gradient as a list of row numbers and a matrix of values, checked."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...runtime.tensors import check_storage, contiguous
from .._compat import sparse_parts


class Rows(NamedTuple):
    """Both are contiguous. A row is all that one index names."""

    indices: Tensor  # [count]
    values: Tensor  # [count, ...]


def is_on_cpu(grad: Tensor) -> bool:
    return grad.is_sparse and grad.is_cpu and type(grad) is Tensor


def row_width(grad: Tensor) -> int:
    return math.prod(grad.shape[grad.sparse_dim() :])


def check_indices(name: str, grad: Tensor) -> None:
    """torch builds sparse tensors unchecked, and its own kernels trust them."""
    indices = sparse_parts(grad)[0]
    sizes = torch.tensor(grad.shape[: len(indices)], device=indices.device)[:, None]
    for dim, place in ((indices < 0) | (indices >= sizes)).nonzero()[:1].tolist():
        raise IndexError(
            f"index {place} of the sparse gradient of {name} is {int(indices[dim, place])}, but "
            f"dimension {dim} has size {grad.shape[dim]}; build the gradient with indices in range"
        )


def rows_of(name: str, grad: Tensor) -> Rows:
    """With one sparse dimension, the range of the indices is left for the kernel to check."""
    (indices, values), dims, shape = sparse_parts(grad), grad.sparse_dim(), grad.shape
    count = indices.shape[-1]
    if (indices.shape, indices.dtype, values.shape, values.dtype) != (
        (dims, count),
        torch.int64,
        (count, *shape[dims:]),
        grad.dtype,
    ):
        raise ValueError(
            f"the sparse gradient of {name} has indices {list(indices.shape)} and values "
            f"{list(values.shape)}, which do not make a tensor of shape {list(shape)}; build it "
            "with check_invariants=True"
        )
    check_storage(f"the gradient of {name}", indices)
    check_storage(f"the gradient of {name}", values)
    if dims != 1:
        check_indices(name, grad)
        strides = [math.prod(shape[dim + 1 : dims]) for dim in range(dims)]
        indices = (indices * indices.new_tensor(strides)[:, None]).sum(0)
    return Rows(contiguous(indices), contiguous(values))


def densified(name: str, grad: Tensor, dtype: torch.dtype) -> Tensor:
    """Repeated rows are summed in `dtype`, in their given order."""
    indices, values = rows_of(name, grad)
    check_indices(name, grad)
    rows = math.prod(grad.shape[: grad.sparse_dim()])
    dense = values.new_zeros((rows, *values.shape[1:]), dtype=dtype)
    return dense.index_add_(0, indices.view(-1), values.detach().to(dtype)).view(grad.shape)
