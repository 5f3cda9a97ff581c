"""What a tensor must be before a kernel may use its memory."""

import torch
from torch import Tensor

from ..codegen import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT8, Typed

FORMATS = {
    torch.float64: FLOAT64,
    torch.float32: FLOAT32,
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.float8_e4m3fn: FLOAT8,
    torch.int8: INT8,
}
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

# A subclass may mean anything by its memory, or have none: its data_ptr() is then 0, silently.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's elements lie in this process's memory, where its strides say."""
    return (
        type(tensor) in PLAIN_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def span(tensor: Tensor) -> int:
    """How many elements lie from a tensor's first to its last, gaps included."""
    if tensor.is_contiguous():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one block of memory, in any order, each at a place of its own."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.is_contiguous() or tensor.permute(order).is_contiguous()


def check_storage(name: str, tensor: Tensor) -> None:
    """Refuse a tensor whose storage was freed or shrunk, as FSDP does between uses."""
    needed = (tensor.storage_offset() + span(tensor)) * tensor.itemsize
    held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    if held < needed and tensor.numel():
        raise RuntimeError(
            f"{name} needs {needed} bytes, but its storage holds {held}; "
            "restore the storage before this call"
        )


def check(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    """Refuse anything but an ordinary CPU tensor of one of `dtypes`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; convert it to {wanted}")
    if not is_plain(tensor):
        if tensor.is_meta:
            raise ValueError(f"{name} is on the meta device; load it, with assign=True")
        if not tensor.is_cpu:
            raise ValueError(f"{name} is on {tensor.device}; move it to the CPU")
        raise TypeError(
            f"{name} is a {type(tensor).__name__} of layout {tensor.layout}; "
            "pass an ordinary dense tensor"
        )
    check_storage(name, tensor)


def contiguous(tensor: Tensor) -> Tensor:
    """The tensor if its memory holds its values in order, and otherwise a copy that does."""
    if tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    check_storage("a tensor", tensor)
    return tensor.resolve_neg().contiguous()


def floats_of(tensor: Tensor | None) -> Typed:
    """What fills a record's `Floats` field, for a checked weight that stays where it is."""
    return Typed() if tensor is None else Typed(tensor.data_ptr(), FORMATS[tensor.dtype])
