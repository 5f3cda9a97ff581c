"""The names that torch's tensor subclasses are built on, and that it does not promise to keep.

A missing one raises AttributeError or ImportError when it is first needed.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_map_only"]

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
_FSDP = "torch.distributed.fsdp._fully_shard."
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


def is_asked_by_fsdp() -> bool:
    """Whether `fully_shard` has called our caller. A module has no other way to exempt a weight."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(_FSDP)


def modules_asked_to_train() -> Iterable[nn.Module]:
    """Those that `Module.requires_grad_` is going through, if it has called our caller."""
    frame = sys._getframe(2)
    is_torch = frame.f_code is getattr(nn.Module.requires_grad_, "__code__", None)
    return frame.f_locals["self"].modules() if is_torch else ()


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that a call of an operator would change."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    return tree_leaves([given.get(argument.name) for argument in declared if argument.is_write])
