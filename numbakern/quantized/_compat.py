"""The names that torch's tensor subclasses are built on, and gguf's grids: neither is promised.

A missing one raises AttributeError or ImportError when it is first needed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_map_only"]

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def wrapper(
    kind: Any,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """An instance of a subclass that has no memory of its own."""
    return Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)


def swap(first: Tensor, second: Tensor) -> None:
    """`torch.utils.swap_tensors`, which would refuse any tensor that the compiler has seen."""
    torch._C._swap_tensor_impl(first, second)
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call of an operator would change."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return tree_leaves([given.get(argument.name) for argument in declared if argument.is_write])


def grid_of(name: str) -> bytes:
    """The points of a GGUF type, end to end."""
    try:
        from gguf import quants
    except ImportError:
        raise ImportError(f"weights in {name} need gguf; run: pip install gguf") from None
    kind = getattr(quants, name)
    kind.init_grid()
    return kind.grid.astype("int8").tobytes()
