"""Refusing writes to a quantised weight, and to views of its temporary float copy."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import _compat


class ReadOnlyError(RuntimeError):
    """Something has tried to change a quantised weight."""


def refuse_write(how: object) -> NoReturn:
    raise ReadOnlyError(
        f"a quantised weight cannot be changed by {how}; in a transformers model, call "
        "requires_grad_() on its module, which makes that float; otherwise dequantize() it, or "
        "write to an int8 layer's codes and scales"
    )


def refuse_numpy() -> NoReturn:
    raise RuntimeError(
        "a quantised weight has no array of floats; dequantize() it first. If accelerate is "
        "offloading it to disk, drop that: a weight that was loaded in place is read from its file"
    )


class ReadOnly(Tensor):
    """A view of a weight's temporary copy. A write to a plain one would be lost in silence."""

    values_: Tensor
    __torch_function__ = _compat.NO_TORCH_FUNCTION  # type: ignore[assignment]
    data = property(lambda self: self.detach(), lambda *_: refuse_write("assigning to .data"))

    def tolist(self) -> Any:
        return self.values_.tolist()

    def numpy(self, *, force: bool = False) -> NoReturn:
        refuse_numpy()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(value, cls) for value in _compat.written_by(func, args, kwargs or {})):
            refuse_write(func)
        if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
            return result
        with like_base(func, args):
            args, kwargs = _compat.tree_map_only(cls, lambda v: v.values_, (args, kwargs or {}))
            result = func(*args, **kwargs)
            return _compat.tree_map_only(Tensor, read_only, result) if func.is_view else result


def read_only(view: Tensor) -> Tensor:
    result = _compat.wrapper(ReadOnly, view.shape, view.stride(), view.dtype, view.device)
    result.values_ = view
    return result


def like_base(operator: Any, args: Any) -> AbstractContextManager[Any]:
    """Even in inference mode, torch wants a view of an ordinary tensor to be an ordinary one."""
    is_needed = (
        operator.is_view and torch.is_inference_mode_enabled() and not args[0].is_inference()
    )
    return torch.inference_mode(False) if is_needed else nullcontext()
