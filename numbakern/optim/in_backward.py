"""`step_in_backward`: update each parameter as its gradient arrives, and free the gradient.

A gradient's hook cannot tell whether it is final. A scaler or DDP may have yet to finish it, and a
reentrant checkpoint may add to it. So the first pass only watches, and is applied in `step`.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _compat, options, shards
from .base import FusedOptimizer
from .convert import unwrap
from .step.members import Member
from .step.plan import Plan

_NO_SCALER = (
    "step_in_backward cannot work with GradScaler, which unscales only after the backward pass; "
    "remove one of them (bfloat16 needs no scaler)"
)
_NO_DDP = (
    "step_in_backward would step before DistributedDataParallel averages the gradients; remove it, "
    "and use step"
)
_NO_SECOND_PASS = (
    "a second backward pass reached the parameters before optimizer.step(); with step_in_backward "
    "gradients cannot accumulate, so sum the losses or remove it. If reentrant checkpoints have "
    "just been turned on, remove it and call it again"
)


class InBackward:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = optimizer
        self._plans: dict[int, Plan] = {}
        self._hooks: dict[int, Any] = {}
        self._updated: set[int] = set()
        self._held: dict[int, list[Member]] = {}  # to be updated when the pass ends
        self._arrived: dict[int, tuple[Tensor, int]] = {}  # the first pass's gradients, versioned
        self._backward_number = -1
        self._has_nested = self._backward_is_over = False
        self._check_options()
        self._hook_parameters()
        optimizer._in_backward = self

    def _check_options(self) -> None:
        if options.guard(self._optimizer.param_groups) != options.Guard():
            raise ValueError(
                "max_grad_norm and skip_nonfinite need all gradients at once, which "
                "step_in_backward never has; remove one of them"
            )

    def _hook_parameters(self) -> None:
        listed: dict[int, list[Member]] = {}
        for member in self._optimizer._members():
            if member.param.requires_grad and id(member.param) not in self._hooks:
                listed.setdefault(id(member.param), []).append(member)
        if any(shards.spread(members[0].param) for members in listed.values()):
            raise ValueError(
                "step_in_backward would step before FSDP reduces the gradients; use step"
            )
        for key, members in listed.items():
            hook = partial(self._on_gradient, members)
            self._hooks[key] = members[0].param.register_post_accumulate_grad_hook(hook)

    def _on_gradient(self, members: list[Member], param: Tensor) -> None:
        try:
            if self._backward_is_over or id(param) in self._updated:
                raise RuntimeError(_NO_SECOND_PASS)
            if not (self._updated or self._held):
                self._on_backward_start()
        except BaseException:
            param.grad = None
            raise
        self._has_nested |= _compat.backward_number() != self._backward_number
        if not self._plans and param.grad is not None:
            self._arrived[id(param)] = param.grad, _compat.version(param.grad)
        if self._arrived or self._has_nested:
            self._held[id(param)] = members
        else:
            self._update(members)

    def _update(self, members: list[Member]) -> None:
        param = members[0].param
        try:
            plan = self._plans.get(id(param))
            self._plans[id(param)] = self._optimizer._update(
                [param] * len(members), lambda: members, plan
            )
            self._updated.add(id(param))
        finally:
            param.grad = None

    def _update_held(self) -> None:
        while self._held:
            self._update(self._held.pop(next(iter(self._held))))

    def _on_backward_start(self) -> None:
        self._check_options()
        self._backward_number = _compat.backward_number()
        _compat.after_outermost_backward(self._on_backward_end)

    def _on_backward_end(self, began_nested: bool) -> None:
        self._has_nested |= began_nested
        if self._arrived:
            self._put_aside()
        else:
            self._update_held()
        self._backward_is_over = bool(self._updated or self._arrived)

    def _put_aside(self) -> None:
        """Take the first pass's gradients, as later ones are. Nobody may have written to them."""
        is_changed = False
        for key, (grad, version) in self._arrived.items():
            param = self._held[key][0].param
            is_changed |= _compat.version(grad) != version or param.grad is not grad
            param.grad = None
        if is_changed:
            self._held, self._arrived = {}, {}
            raise RuntimeError(_NO_DDP)

    def _give_back(self) -> None:
        while self._arrived:
            key, (grad, _) = self._arrived.popitem()
            self._held[key][0].param.grad = grad

    def finish_step(self) -> set[int]:
        """Returns the ids of the parameters that have been updated."""
        try:
            if hasattr(self._optimizer, "found_inf"):
                raise RuntimeError(_NO_SCALER)
            self._give_back()
            self._update_held()
            self._hook_parameters()  # those that were added or unfrozen since
            return self._updated
        finally:
            self._updated, self._held, self._arrived = set(), {}, {}
            self._backward_is_over = False

    def remove(self) -> None:
        """Go back to updating in `optimizer.step()`."""
        self._give_back()
        for hook in self._hooks.values():
            hook.remove()
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None


def step_in_backward(optimizer: torch.optim.Optimizer) -> InBackward:
    """Update each parameter during the backward pass, so that gradients never exist all at once.

    Keep calling `optimizer.step()` and the scheduler after each backward pass, as before. The first
    pass is applied only there. Global clipping, GradScaler, DDP and a second backward pass before
    `step()` raise. Returns a handle whose `remove()` undoes this.
    """
    inner = unwrap(optimizer)
    if not isinstance(inner, FusedOptimizer):
        raise TypeError(
            f"optimizer is a {type(inner).__name__}; call numbakern.optim.fuse on it first"
        )
    if inner._in_backward is not None:
        raise RuntimeError("this optimizer already steps in backward; remove that handle first")
    if getattr(optimizer, "scaler", None) is not None:  # accelerate's
        raise RuntimeError(_NO_SCALER)
    return InBackward(inner)
