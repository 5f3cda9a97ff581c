"""`step_in_backward`: update each parameter as its gradient arrives, and free the gradient."""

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


def _refuse_what_acts_too_late(param: Tensor) -> None:
    """A scaler and DDP finish a gradient after we have used it, and neither tells the optimizer in
    time. So the first backward pass looks for them.
    """
    is_product = any(
        type(getattr(root, "grad_fn", None)).__name__ == "MulBackward0"
        for root in _compat.backward_roots()
    )
    if is_product and any(map(_compat.has_scaled, _compat.alive(torch.amp.GradScaler))):
        raise RuntimeError(_NO_SCALER)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for wrapper in _compat.alive(torch.nn.parallel.DistributedDataParallel):
            if any(param is other for other in wrapper.parameters()):
                raise RuntimeError(
                    "step_in_backward would step before DistributedDataParallel averages the "
                    "gradients; remove it, and use step"
                )


def _pass_has_reentrant_checkpoint() -> bool:
    """Such a checkpoint hides which parameters it will read, and add gradients to."""
    roots = _compat.backward_roots()
    waiting: list[Any] = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            if _compat.is_reentrant_checkpoint(node):
                return True
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return False


class InBackward:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: FusedOptimizer) -> None:
        self._optimizer = optimizer
        self._plans: dict[int, Plan] = {}
        self._hooks: dict[int, Any] = {}
        self._updated: set[int] = set()
        self._held: dict[int, list[Member]] = {}  # to be updated when the pass ends
        self._holds_back = self._backward_is_over = False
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
                raise RuntimeError(
                    "a second backward pass reached the parameters before optimizer.step(); with "
                    "step_in_backward gradients cannot accumulate, so sum the losses or remove it"
                )
            if not (self._updated or self._held):
                self._on_backward_start(param)
        except BaseException:
            param.grad = None
            raise
        if self._holds_back or _compat.is_nested_backward():
            self._holds_back = True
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

    def _on_backward_start(self, param: Tensor) -> None:
        self._check_options()
        if not self._plans:
            _refuse_what_acts_too_late(param)
        self._holds_back = _pass_has_reentrant_checkpoint()
        _compat.after_outermost_backward(self._on_backward_end)

    def _on_backward_end(self) -> None:
        while self._held:
            self._update(self._held.pop(next(iter(self._held))))
        self._backward_is_over = bool(self._updated)

    def finish_step(self) -> set[int]:
        """Returns the ids of the parameters that have been updated."""
        updated, self._updated = self._updated, set()
        self._held.clear()
        self._backward_is_over = False
        if hasattr(self._optimizer, "found_inf"):
            raise RuntimeError(_NO_SCALER)
        self._hook_parameters()  # those that were added or unfrozen since
        return updated

    def remove(self) -> None:
        """Go back to updating in `optimizer.step()`."""
        for hook in self._hooks.values():
            hook.remove()
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None


def step_in_backward(optimizer: torch.optim.Optimizer) -> InBackward:
    """Update each parameter during the backward pass, so that gradients never exist all at once.

    Keep calling `optimizer.step()` and the scheduler after each backward pass, as before. Global
    clipping, GradScaler and a second backward pass before `step()` raise. Returns a handle whose
    `remove()` undoes this.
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
