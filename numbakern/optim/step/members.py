"""Each parameter, checked, and what is to be done with it."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.tensors import FORMATS, check_storage, is_dense, is_plain
from .. import shards
from .._compat import is_zero_tensor
from ..options import precision
from ..rule import MAX_MOMENTS, Group, Rule
from ..state.keepers import NEAREST
from ..state.layout import Storage, check_state, replacements, same_order, storage, suits_kernel
from .batch import Batch, Numbers
from .kernels import Row, Variant


class Member(NamedTuple):
    param: Tensor
    group_number: int
    number: int  # among all the optimizer's parameters, as in its state dict


@dataclass
class KernelWork:
    """A parameter that the kernel updates. Its tensors are local shards, if they are DTensors."""

    member: Member
    variant: Variant
    param: Tensor
    grad: Tensor
    keys: tuple[str | None, ...]  # of the state, in the order of a Row: master, moments, step
    state: dict[str, Tensor]
    new_state: dict[str, Tensor]  # the part of it that the optimizer does not hold yet
    is_new: bool
    seed: int | None  # if anything is rounded stochastically

    def is_in_place(self) -> bool:
        """Whether the kernel can use the parameter and the gradient as they lie."""
        param, grad = self.param, self.grad
        return is_dense(param) and same_order(param, grad) and not (param.is_neg() or grad.is_neg())

    def row(self, param: Tensor, grad: Tensor) -> Row:
        master, *moments, step = (self.state[key].data_ptr() if key else 0 for key in self.keys)
        key = start = 0
        if self.seed is not None:
            digest = hashlib.sha256(f"{self.seed} {self.member.number}".encode()).digest()
            key = int.from_bytes(digest[:7], "little")
            start = shards.first_element(self.member.param)
        return Row(
            param=param.data_ptr(),
            grad=grad.data_ptr(),
            master=master,
            first_moment=moments[0],
            second_moment=moments[1],
            third_moment=moments[2],
            step=step,
            size=param.numel(),
            is_new=self.is_new,
            noise_key=key,
            noise_start=start,
        )

    def update_alone(self, numbers: Numbers) -> None:
        """Update through dense copies of what needs them. Right for any layout and overlap."""
        param, grad = self.param.detach(), self.grad.detach()
        if not is_dense(param) or param.is_neg():
            param = torch.empty_like(param).copy_(param)
        is_aliased = grad.untyped_storage().data_ptr() == param.untyped_storage().data_ptr()
        if not same_order(param, grad) or grad.is_neg() or is_aliased:
            grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
        Batch(self.variant, [self.row(param, grad)]).update(numbers)
        if param.data_ptr() != self.param.data_ptr():
            self.param.detach().copy_(param)


@cache
def variant(
    rule: Rule, moments: int, param: torch.dtype, grad: torch.dtype, kept: Storage
) -> Variant:
    formats = FORMATS[param], FORMATS[grad], FORMATS[kept.moment_dtype]
    return Variant(rule, *formats, moments, kept.param_keeper, kept.moment_keeper)


def _check_tensors(name: str, rule: Rule, param: Tensor, grad: Tensor) -> None:
    if grad.shape != param.shape:
        raise ValueError(
            f"{name} has shape {list(param.shape)}, but its gradient {list(grad.shape)}; "
            "clear the gradient after resizing a parameter"
        )
    if grad.is_sparse and not rule.takes_sparse:
        raise RuntimeError(
            f"{rule.name} does not support sparse gradients, which {name} has; use SparseAdam"
        )
    param, grad = shards.local(param), shards.local(grad)
    if is_plain(grad):
        check_storage(f"the gradient of {name}", grad)
    if is_plain(param):
        check_storage(name, param)
        if param.numel() and any(
            n > 1 and not step for n, step in zip(param.shape, param.stride(), strict=True)
        ):
            raise RuntimeError(f"{name} is expanded, so its elements share memory; clone it")


def _check_torch_can_honour(name: str, group: Group, param: Tensor) -> None:
    options = precision(group)
    kept = storage(param.dtype, options)
    if kept.param_keeper is not NEAREST:
        option = "master_weights" if kept.master_key else "stochastic_rounding"
    elif options.state_dtype not in (None, param.dtype):
        option = "state_dtype"
    else:
        return
    raise ValueError(
        f"{option} needs the CPU kernel, but {name} goes through torch's update (it is not a "
        "dense, real CPU tensor with such a gradient, or is differentiable); give it a group "
        f"without {option}"
    )


def _expected_grad(param: Tensor) -> Tensor:
    """A tensor like the gradient that an idle parameter will get. It is never read."""
    dtype = getattr(param, "grad_dtype", None) or param.dtype
    return param if dtype is param.dtype else torch.empty_like(param, dtype=dtype)


def examine(
    member: Member, rule: Rule, group: Group, state: Mapping[str, Any], start: float
) -> KernelWork | None:
    """Check a parameter, changing nothing. Returns None if torch must update it."""
    param, grad, name = member.param, member.param.grad, f"parameter {member.number}"
    if grad is None:
        grad = _expected_grad(param)
    elif is_zero_tensor(grad):
        grad = param.grad = torch.zeros_like(param, dtype=grad.dtype)
    _check_tensors(name, rule, param, grad)
    check_state(name, rule, group, param, state)
    moments = list(rule.moments(group))
    tensors = [param, grad, *(state[key] for key in moments if state.get(key) is not None)]
    if any(tensor.device != param.device for tensor in tensors):
        raise ValueError(
            f"{name} is on {param.device}, but its gradient or state is not; after moving a model, "
            "call optimizer.load_state_dict(optimizer.state_dict())"
        )
    place, shape = shards.placement(param), shards.local(param).shape
    if (
        group["differentiable"]
        or group.get("capturable")
        or not all(map(suits_kernel, tensors))
        or any(shards.placement(t) != place or shards.local(t).shape != shape for t in tensors)
    ):
        _check_torch_can_honour(name, group, param)
        return None

    options = precision(group)
    kept = storage(param.dtype, options)
    new_state = replacements(rule, group, param, state, start)
    step_key = "step" if rule.counts_steps or kept.is_stochastic else None
    keys = (kept.master_key, *moments, *[None] * (MAX_MOMENTS - len(moments)), step_key)
    whole = {
        key: shards.local(new_state[key] if key in new_state else state[key]) for key in keys if key
    }
    return KernelWork(
        member,
        variant(rule, len(moments), param.dtype, grad.dtype, kept),
        shards.local(param),
        shards.local(grad),
        keys,
        whole,
        new_state,
        any(state.get(key) is None for key in moments),
        options.seed if kept.is_stochastic else None,
    )
