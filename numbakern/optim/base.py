"""What all the fused optimizers share: the step, and saving and loading."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..runtime.interrupts import uninterrupted
from . import options, scaling
from ._compat import MeetsScaler, outside_the_compiler
from .rule import Group, Rule
from .state import loading
from .step.attendance import Attendance
from .step.batch import compile_for, numbers
from .step.fallback import torch_update
from .step.members import Member
from .step.norm import grad_norm
from .step.plan import Plan

_grad_of = attrgetter("grad")


class FusedOptimizer(MeetsScaler, torch.optim.Optimizer):
    """A subclass names its rule, and inherits from torch's optimizer of that rule as well."""

    _rule: ClassVar[Rule]
    _torch_class: ClassVar[type[torch.optim.Optimizer]]

    # These have no value on the class. Lightning's wrappers inherit from it, and pass on to the
    # optimizer only what they cannot find there.
    grad_norm: Tensor | None
    """The last gradient norm before clipping, if `max_grad_norm` or `skip_nonfinite` is set."""

    _shard_group: Any
    _plan: Plan | None
    _in_backward: Any  # the handle of step_in_backward

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Takes the arguments of torch's class, and our options."""
        names = inspect.signature(self._torch_class).parameters
        given: Any = {name: kwargs.pop(name) for name in list(kwargs) if name not in names}
        super().__init__(*args, **kwargs)
        self._adopt(given)

    def _fill_in_attributes(self) -> None:
        for name in ("grad_norm", "_shard_group", "_plan", "_in_backward"):
            vars(self).setdefault(name, None)

    def _adopt(self, given: options.Options) -> None:
        """Take on our options, once torch's constructor has made the groups."""
        self._fill_in_attributes()
        chosen = options.chosen(given)
        for group in self.param_groups:
            options.check(group)
        options.guard([chosen | group for group in self.param_groups])
        self.defaults.update(chosen)
        self._shard_group = given.get("shard_group", self._shard_group)
        for group in self.param_groups:
            group.update(chosen | group)
            # ZeRO copies our arguments into its groups and ours back. A process group in either
            # would keep its state dict from being saved.
            if "shard_group" in group:
                group["shard_group"] = None

    @outside_the_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. On bad input, raise and change nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            if self._in_backward is not None:
                self._in_backward.finish_step()
            if (unscale := scaling.unscaling(self)) is not None:
                params = [param for group in self.param_groups for param in group["params"]]
                self._plan = self._update(params, self._members, self._plan, unscale)
        except BaseException:
            scaling.forget(self)
            raise
        return loss

    def _unscales_in_step(self) -> bool:
        if self._in_backward is not None:
            return True  # to meet any scaler, and refuse it
        # A wrapper has no groups of its own, and `step` would not see a scale that was left on it.
        return scaling.has_float16_gradient(vars(self).get("param_groups", []))

    def _members(self) -> list[Member]:
        listed = [
            (param, n) for n, group in enumerate(self.param_groups) for param in group["params"]
        ]
        return [Member(*pair, number) for number, pair in enumerate(listed)]

    def _update(
        self,
        params: list[Tensor],
        members: Callable[[], Sequence[Member]],
        plan: Plan | None,
        unscale: float = 1.0,
    ) -> Plan:
        """Update `params`, by `plan` if it still holds. Returns the plan to try next time."""
        groups, grads = self.param_groups, list(map(_grad_of, params))
        guard = options.guard(groups)
        attendance = plan.attendance if plan else Attendance()
        attendance.note(grads)
        if plan is None or not plan.refresh(groups, params, grads, self.state):
            start = self.defaults.get(self._rule.start_key, 0)
            plan = Plan(self._rule, groups, members(), self.state, start, attendance)
        clip, is_finite = 1.0, True
        if guard.max_grad_norm is not None or guard.skip_nonfinite:
            options.check(guard._asdict())
            norm, is_finite = grad_norm(plan, params, self._shard_group)
            norm *= unscale
            dtype = torch.float64 if params and params[0].dtype is torch.float64 else torch.float32
            self.grad_norm = torch.tensor(norm, dtype=torch.float64, device="cpu").to(dtype)
            if guard.max_grad_norm is not None:
                clip = min(guard.max_grad_norm / (norm + 1e-6), 1.0)  # NaN stays, as in torch
        if is_finite or not guard.skip_nonfinite:
            self._carry_out(plan, clip * unscale)
        plan.release()
        return plan

    def _carry_out(self, plan: Plan, clip: float) -> None:
        # Whatever can fail comes first: reading hyperparameters, compiling, and torch's update.
        by_group = {n: numbers(self._rule, self.param_groups[n], clip) for n in plan.kernel_groups}
        for variant in {work.variant for work in plan.alone}:
            compile_for(variant)
        if plan.for_torch:
            torch_update(self, self._rule, plan.for_torch, clip)
        increment_version(plan.changed())  # or autograd would not notice the writes
        with uninterrupted() if plan.new_state or plan.alone else nullcontext():
            for param, new_state in plan.new_state:
                self.state[param].update(new_state)
            for launch in plan.launches:
                launch.batch.update(by_group[launch.group_number])
            for work in plan.alone:
                work.update_alone(by_group[work.member.group_number])

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options.check(param_group)
        super().add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        """torch's state dict. A group that uses our options also holds them, and a version."""

        def stamp(_: Any, state_dict: dict[str, Any]) -> None:
            for group in state_dict["param_groups"]:
                if "shard_group" in group:
                    group["shard_group"] = None
                if group.keys() & options.DEFAULTS.keys():
                    group[options.FORMAT_KEY] = options.FORMAT_VERSION

        with self.register_state_dict_post_hook(stamp, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load ours or torch's. One that does not fit raises ValueError, and changes nothing."""
        state: dict[Any, Any] = {}

        # As hooks, these run after the user's own pre-hooks and before their post-hooks.
        def check(_: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
            groups, loaded = loading.load(self._rule, self.param_groups, state_dict)
            state.update(loaded)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(state), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shard_group": self._shard_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "defaults" in state:  # a new copy, and not a call from `load_state_dict`
            self._fill_in_attributes()
