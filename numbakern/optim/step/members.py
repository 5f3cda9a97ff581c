"""Each parameter, checked, and what is to be done with it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...codegen import ABSENT
from ...runtime.tensors import FORMATS, check_storage, is_dense, is_plain
from .. import noise, shards
from .._compat import is_fsdp1_parameter, is_zero_tensor
from ..options import Group, precision
from ..rule import Rule
from ..sparse import gradients
from ..state.blocks import rows_and_width
from ..state.codecs import BLOCKS, ROWS
from ..state.keys import AVERAGE, STEP
from ..state.layout import (
    KERNEL_DTYPES,
    Changes,
    Storage,
    check_state,
    replacements,
    same_order,
    slot_shapes,
    storage,
    storage_of,
    suits_kernel,
)
from ..state.masters import wide
from ..state.roundings import NEAREST, PAIRS
from ..tracing.trace import Update
from .runs import Entry, Variant


class Member(NamedTuple):
    param: Tensor
    group_number: int
    number: int  # among all the optimizer's parameters, as in its state dict
    part: int | None  # if other ranks hold other data under that number, which rank this is

    @property
    def name(self) -> str:
        return f"parameter {self.number}"


@dataclass
class KernelWork:
    """A parameter that the kernel updates. Its tensors are local shards, if they are DTensors."""

    member: Member
    variant: Variant
    param: Tensor
    grad: Tensor
    master_key: str | None
    slot_keys: list[str]  # in the order of an entry's `slots`
    state: dict[str, Tensor]  # all that the step reads or writes
    changes: Changes  # which the optimizer's own state has yet to get
    is_new: bool
    seed: int | None  # if anything is rounded stochastically
    is_densified: bool  # whether `grad` is a copy of a sparse one

    @property
    def needs_rows(self) -> bool:
        return self.variant.is_sparse or self.variant.codec.has_rows

    def is_in_place(self) -> bool:
        """Whether the kernel can use the parameter and the gradient as they lie."""
        param, grad = self.param, self.grad
        if param.is_neg() or self.is_densified:
            return False
        if not (param.is_contiguous() if self.needs_rows else is_dense(param)):
            return False
        return self.variant.is_sparse or (same_order(param, grad) and not grad.is_neg())

    def _width(self) -> int:
        if self.variant.is_sparse:
            return gradients.row_width(self.grad)
        shape = self.param.shape
        return math.prod(shape[1:]) if self.variant.codec is ROWS else rows_and_width(shape)[1]

    def entry(self, param: Tensor, grad: Tensor, state: Mapping[str, Tensor]) -> Entry:
        key = start = 0
        if self.seed is not None:
            key = noise.key(self.seed, self.member.param, self.member.number, self.member.part)
            start = shards.first_element(self.member.param)
        address = {key: tensor.data_ptr() for key, tensor in state.items()}
        return Entry(
            param=param.data_ptr(),
            grad=0 if grad.is_sparse else grad.data_ptr(),
            master=address.get(self.master_key or "", 0),
            average=address.get(AVERAGE, 0),
            slots=[address[key] for key in self.slot_keys],
            step=address.get(STEP, 0),
            size=param.numel(),
            width=self._width(),
            is_new=self.is_new,
            noise_key=key,
            noise_start=start,
        )


@cache
def variant(
    update: Update,
    param: torch.dtype,
    grad: torch.dtype,
    kept: Storage,
    averages: bool = False,
    is_sparse: bool = False,
) -> Variant:
    is_plain_bfloat16 = (
        param is grad is kept.slot_dtype is torch.bfloat16 and not kept.is_stochastic
    )
    if is_plain_bfloat16 and update.slots and not (kept.master_key or averages or is_sparse):
        kept = kept._replace(param_rounding=PAIRS, slot_rounding=PAIRS)
    return Variant(
        update=update,
        param=FORMATS[param],
        grad=FORMATS[grad],
        slot=FORMATS[kept.slot_dtype] if update.slots else ABSENT,
        # Every row's average moves at every step, so a sparse step leaves them for another pass.
        average=FORMATS[wide(param)] if averages and not is_sparse else ABSENT,
        param_rounding=kept.param_rounding,
        slot_rounding=kept.slot_rounding,
        codec=kept.codec,
        is_sparse=is_sparse,
    )


def _check_tensors(name: str, rule: Rule, param: Tensor, grad: Tensor) -> None:
    if grad.shape != param.shape:
        raise ValueError(
            f"{name} has shape {list(param.shape)}, but its gradient {list(grad.shape)}; "
            "clear the gradient after resizing a parameter"
        )
    if grad.is_sparse and not rule.sparse:
        raise RuntimeError(
            f"{rule.name} does not support sparse gradients, which {name} has; use "
            "FusedSparseAdam, or give a rule of your own a sparse_rule"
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


def _check_rows(name: str, kept: Storage, param: Tensor, grad: Tensor) -> None:
    """A codec that has rows must be given whole ones."""
    if kept.codec is ROWS and (is_fsdp1_parameter(param) or not shards.has_whole_rows(param)):
        raise ValueError(
            f"{name} is sharded within its rows, which a row-wise rule needs whole; shard it along "
            "its first dimension, as fully_shard does"
        )
    is_by_rows = not grad.is_sparse or grad.sparse_dim() == 1
    if kept.codec.has_rows and not is_by_rows:
        raise ValueError(
            f"the gradient of {name} has {grad.sparse_dim()} sparse dimensions, but 8-bit and "
            "row-wise state need whole rows; use grad.to_dense().to_sparse(1)"
        )
    if kept.codec is BLOCKS and grad.is_sparse and param.dim() == 1:
        raise ValueError(
            f"{name} is a vector with a sparse gradient, which would update parts of 8-bit "
            "blocks; give it a group without state_dtype"
        )


def _check_torch_can_honour(name: str, group: Group, param: Tensor) -> None:
    options = precision(group)
    kept = storage(param.dtype, options)
    if kept.param_rounding is not NEAREST:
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


def _goes_to_kernel(group: Group, param: Tensor, grad: Tensor, slots: list[Tensor]) -> bool:
    if group.get("differentiable") or group.get("capturable"):
        return False
    if not (suits_kernel(param) and grad.dtype in KERNEL_DTYPES):
        return False
    place, shape = shards.placement(param), shards.local(param).shape
    return all(
        (is_plain(shards.local(tensor)) or gradients.is_on_cpu(tensor))
        and not tensor.is_complex()
        and shards.placement(tensor) == place
        and (tensor.shape != param.shape or shards.local(tensor).shape == shape)
        and (not place or shards.local(tensor).shape[:1] == shape[:1])
        for tensor in (grad, *slots)
    )


def examine(
    member: Member, rule: Rule, group: Group, state: Mapping[str, Any], start: float
) -> KernelWork | None:
    """Check a parameter, changing nothing. Returns None if torch must update it."""
    param, grad, name = member.param, member.param.grad, member.name
    if grad is None:
        grad = _expected_grad(param)
    elif is_zero_tensor(grad):
        grad = param.grad = torch.zeros_like(param, dtype=grad.dtype)
    _check_tensors(name, rule, param, grad)
    update = rule.update(group, grad.is_sparse)
    check_state(name, update, rule.counts_steps, param, state)
    stored = slot_shapes(update, param, state)
    slots = [state[key] for key in stored if state.get(key) is not None]
    others = [state[AVERAGE]] if state.get(AVERAGE) is not None else []
    if any(tensor.device != param.device for tensor in (grad, *slots, *others)):
        raise ValueError(
            f"{name} is on {param.device}, but its gradient or state is not; after moving a model, "
            "call optimizer.load_state_dict(optimizer.state_dict())"
        )
    if not _goes_to_kernel(group, param, grad, slots + others):
        _check_torch_can_honour(name, group, param)
        if grad.is_sparse and grad.is_cpu:
            gradients.check_indices(name, grad)
        return None

    is_densified = grad.is_sparse and rule.moves_idle_rows and bool(update.slots)
    if is_densified:
        grad, update = gradients.densified(name, grad, wide(grad.dtype)), rule.update(group)
    kept = storage_of(param, group, update)
    _check_rows(name, kept, param, grad)
    changes = replacements(update, rule.counts_steps, group, param, state, start)
    averages = group.get("ema_decay") is not None
    slot_keys = [slot + part.suffix for part in kept.codec.parts for slot in update.slots]
    step_key = STEP if rule.counts_steps or kept.is_stochastic else None
    keys = (kept.master_key, *slot_keys, step_key, AVERAGE if averages else None)
    return KernelWork(
        member=member,
        variant=variant(update, param.dtype, grad.dtype, kept, averages, grad.is_sparse),
        param=shards.local(param),
        grad=shards.local(grad),
        master_key=kept.master_key,
        slot_keys=slot_keys,
        state={key: shards.local(changes.get(key, state.get(key))) for key in keys if key},
        changes=changes,
        is_new=len(slots) < len(stored),
        seed=precision(group).seed if kept.is_stochastic else None,
        is_densified=is_densified,
    )
