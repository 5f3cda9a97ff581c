"""Kernels as torch operators, so that autograd, the compiler and the profiler can see them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._compat import is_in_forward_mode, may_be_in_forward_mode, needs_dispatcher
from .tensors import PLAIN_TYPES

_library = torch.library.Library("numbakern", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register `run` as an operator. `fake` makes empty results of the right shapes."""
    name = _library.define(schema)

    def checked_fake(*args: Any) -> Any:
        # One meta tensor among real ones leads here too, and must not give an empty answer.
        devices = {str(arg.device) for arg in args if isinstance(arg, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"{name} got tensors on {sorted(devices)}; load them all on the CPU")
        return fake(*args)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"numbakern::{name}", checked_fake, lib=_library)
    return getattr(torch.ops.numbakern, name).default


def define_gradient(
    operator: Any, backward: Callable[..., Any], save: Callable[..., None] | None = None
) -> None:
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_library)


def refuse_gradient(operator: Any, message: str) -> None:
    def backward(*_: Any) -> None:
        raise NotImplementedError(message)

    define_gradient(operator, backward)


def is_watched(x: Tensor, *others: Any) -> bool:
    """Whether anything must see this call as an operator. If not, the dispatcher is skipped.

    Raises under forward-mode differentiation, where torch would leave out the tangent in silence.
    """
    if torch.compiler.is_compiling():
        return True
    if may_be_in_forward_mode() and is_in_forward_mode((x, *others)):
        raise NotImplementedError("int8 layers have no forward-mode derivative; use backward")
    if torch.is_grad_enabled():
        for tensor in (x, *others):
            if getattr(tensor, "requires_grad", False):
                return True
    return type(x) not in PLAIN_TYPES or x.is_meta or bool(needs_dispatcher(x))


def autocast(x: Tensor) -> Tensor:
    """The input as a float layer would take it under `torch.autocast`."""
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, but is a {type(x).__name__}")
    if torch.is_autocast_enabled("cpu") and x.dtype in (torch.float32, torch.bfloat16, torch.half):
        return x.to(torch.get_autocast_dtype("cpu"))
    return x


def refuse_frozen(names: tuple[str, ...], tensors: tuple[Tensor | None, ...]) -> None:
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is not None and tensor.requires_grad:
            raise RuntimeError(f"{name} is frozen and gets no gradient; detach it")
