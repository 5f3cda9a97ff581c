"""What all the fused optimizers share: the step, and saving and loading."""

import inspect
import math
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..runtime.interrupts import uninterrupted
from . import averaging, noise, options, scaling, shards, wrappers
from ._compat import MeetsScaler, QuickToStep, outside_the_compiler
from .options import Group
from .rule import Rule
from .state import loading, saving
from .state.keys import AVERAGE
from .state.layout import change
from .state.masters import local_master
from .step import alone
from .step.batch import numbers
from .step.fallback import torch_update
from .step.idle import IdleParameters
from .step.members import Member
from .step.norm import grad_norm
from .step.plan import Plan, reading

_grad_of = attrgetter("grad")


class FusedOptimizer(MeetsScaler, QuickToStep, torch.optim.Optimizer):
    """An optimizer that is nothing but its `rule`. Its constructor takes torch's `params` and
    `defaults`, and then the options of `FusedAdam`.

    Attributes:
        rule: a static method `rule(p, g, state, h)`, which returns the new weight of one element.
        sparse_rule: the same for the rows that a sparse gradient names. Without it, those raise.
        fallback: torch's optimizer of the same rule and state, if there is one, for parameters that
            the kernel cannot take. Without it, the rule itself runs on torch's operators.

    >>> class SignSGD(FusedOptimizer):
    ...     @staticmethod
    ...     def rule(p, g, state, h):
    ...         return p - h.lr if g > 0 else p + h.lr
    >>> weight = torch.ones(2)
    >>> weight.grad = torch.tensor([3.0, -5.0])
    >>> SignSGD([weight], {"lr": 0.5}).step()
    >>> weight
    tensor([0.5000, 1.5000])
    """

    rule: ClassVar[Any]
    sparse_rule: ClassVar[Any] = None
    fallback: ClassVar[type[torch.optim.Optimizer] | None] = None

    _torch_class: ClassVar[type[torch.optim.Optimizer]]  # whose constructor runs
    _traits: ClassVar[dict[str, Any]] = {}  # of its `Rule`

    # These have no value on the class. Lightning's wrappers inherit from it, and pass on to the
    # optimizer only what they cannot find there.
    grad_norm: Tensor | None
    """The last gradient norm before clipping, if `max_grad_norm` or `skip_nonfinite` is set."""

    _rule: Rule
    _shard_group: Any
    _zero_group: Any  # that of the ZeroRedundancyOptimizer around it
    _seeder: noise.Seeder
    _plan: Plan | None
    _in_backward: Any  # the handle of step_in_backward
    _swaps: list[Any]  # the live weights, for each `averaged()` block that is open
    _new_averages: int  # made since the last step ended

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        bases = (kind for kind in cls.__mro__ if not issubclass(kind, FusedOptimizer))
        cls._torch_class = next(kind for kind in bases if issubclass(kind, torch.optim.Optimizer))
        if "rule" in vars(cls):  # what went with a parent's rule does not go with this one
            for name, default in (("sparse_rule", None), ("fallback", None), ("_traits", {})):
                setattr(cls, name, vars(cls).get(name, default))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not hasattr(type(self), "rule"):
            raise TypeError(f"{type(self).__name__} needs a static method rule(p, g, state, h)")
        names = inspect.signature(self._torch_class).parameters
        given: Any = {name: kwargs.pop(name) for name in list(kwargs) if name not in names}
        super().__init__(*args, **kwargs)
        self._adopt(given)

    @classmethod
    def _new_rule(cls) -> Rule:
        name = cls.__name__.removeprefix("Fused")
        return Rule(name, cls.rule, cls.sparse_rule, **cls._traits)

    def _fill_in_attributes(self) -> None:
        fresh = dict.fromkeys(("grad_norm", "_shard_group", "_zero_group", "_plan", "_in_backward"))
        fresh |= {"_swaps": [], "_new_averages": 0, "_seeder": noise.Seeder()}
        for name, value in fresh.items():
            vars(self).setdefault(name, value)
        vars(self).setdefault("_rule", self._new_rule())

    def _adopt(self, given: options.Options) -> None:
        """Take on our options, once torch's constructor has made the groups."""
        self._fill_in_attributes()
        chosen = options.chosen(given)
        for group in self.param_groups:
            options.check(group)
            self._rule.update(chosen | group)  # so that a fault in the rule shows now
        options.guard([chosen | group for group in self.param_groups])
        self.defaults.update(chosen)
        self._shard_group = given.get("shard_group", self._shard_group)
        for group in self.param_groups:
            group.update(chosen | group)
            # ZeRO copies our arguments into its groups and ours back. A process group in either
            # would keep its state dict from being saved.
            if "shard_group" in group:
                group["shard_group"] = None
        wrappers.look_out(self)

    def _sharers(self) -> Any:
        """The process group whose ranks each hold some of the plain parameters, if there is one."""
        return self._zero_group if self._shard_group is None else self._shard_group

    @outside_the_compiler
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient. On bad input, raise and change nothing."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        try:
            done = () if self._in_backward is None else self._in_backward.finish_step()
            if (unscale := scaling.unscaling(self)) is not None:
                params = [param for group in self.param_groups for param in group["params"]]
                self._plan = self._update(params, self._members, self._plan, unscale, done)
        except BaseException:
            scaling.forget(self)
            raise
        if self._seeder.claims:
            self._seeder.end_step()
        if new := self._new_averages:
            self._new_averages = 0
            averaging.restart_if_first(self, new)
        return loss

    def averaged(self) -> AbstractContextManager[None]:
        """Inside a `with` block, the parameters hold their `ema_decay` averages, rounded to their
        dtype. Afterwards they have their old bits again. Stepping inside it raises.
        """
        return averaging.swapped_in(self)

    def master_weight(self, param: Tensor) -> Tensor:
        """A copy of a parameter as training sees it, in float32 or wider.

        Without `master_weights`, and before its first step, that is the parameter's own value.
        """
        self._refuse_while_averaged("master_weight")
        for group in self.param_groups:
            if any(param is other for other in group["params"]):
                values = local_master(param, group, self.state.get(param, {}))
                return shards.like(param, values.clone(), param.shape)
        raise ValueError("param is not one of this optimizer's; pass the parameter itself")

    def _refuse_while_averaged(self, action: str) -> None:
        if self._swaps:
            raise RuntimeError(
                f"the parameters hold their averages; call {action} outside `with averaged()`"
            )

    def _unscales_in_step(self) -> bool:
        if self._in_backward is not None:
            return True  # to meet any scaler, and refuse it
        # A wrapper has no groups of its own, and `step` would not see a scale that was left on it.
        return scaling.has_float16_gradient(vars(self).get("param_groups", []))

    def _members(self) -> list[Member]:
        listed = [
            (param, n) for n, group in enumerate(self.param_groups) for param in group["params"]
        ]
        sharers = self._sharers()
        return [
            Member(param, group_number, number, shards.part_number(param, sharers))
            for number, (param, group_number) in enumerate(listed)
        ]

    def _update(
        self,
        params: list[Tensor],
        members: Callable[[], Sequence[Member]],
        plan: Plan | None,
        unscale: float = 1.0,
        done: Container[int] = (),
    ) -> Plan:
        """Update `params`, by `plan` if it still holds. Returns the plan to try next time.

        `done` has the ids of those that have taken this step already, in the backward pass.
        """
        self._refuse_while_averaged("step")
        groups, grads = self.param_groups, list(map(_grad_of, params))
        guard = options.guard(groups)
        idle = plan.idle if plan else IdleParameters()
        idle.note(grads)
        if plan is None or not plan.refresh(groups, params, grads, self.state):
            wrappers.note_step(self)
            start = self._rule.start(self.defaults)
            with self._seeder.drawing(groups, self._sharers()):
                plan = Plan(self._rule, groups, members(), self.state, start, idle)
        try:
            if plan.sparse:
                plan.sparse.take_gradients()
            for work in plan.alone:
                alone.prepare(work)
            clip = 1.0 if guard is options.UNGUARDED else self._clip(guard, plan, params, unscale)
            if clip is not None:
                self._carry_out(plan, clip * unscale, done)
        finally:
            plan.release()
        return plan

    def _clip(
        self, guard: options.Guard, plan: Plan, params: list[Tensor], unscale: float
    ) -> float | None:
        """What to multiply the gradients by, or None to skip the step."""
        options.check(guard._asdict())
        norm, is_finite = grad_norm(plan, params, self._sharers())
        norm *= unscale
        dtype = torch.float64 if params and params[0].dtype is torch.float64 else torch.float32
        self.grad_norm = torch.tensor(norm, dtype=torch.float64, device="cpu").to(dtype)
        if guard.skip_nonfinite and not is_finite:
            return None
        if guard.max_grad_norm is None:
            return 1.0
        # NaN stays, as in torch, but not its low bits, which rounding could carry into the sign.
        return math.nan if math.isnan(norm) else min(guard.max_grad_norm / (norm + 1e-6), 1.0)

    def _carry_out(self, plan: Plan, clip: float, done: Container[int]) -> None:
        # Whatever can fail comes first: reading hyperparameters, and torch's update.
        groups = self.param_groups
        read = {key: numbers(groups[key[0]], h, clip) for key, h in plan.hyperparameters.items()}
        if not (plan.averages or plan.for_torch or plan.changes or plan.alone):
            return self._launch(plan, read)
        unaveraged = (
            [m for m in plan.unaveraged() if id(m.param) not in done] if plan.averages else []
        )
        averaging.check(self, unaveraged)
        if plan.for_torch:
            # They wait outside the state, which torch's optimizers fill in only if it is empty.
            firsts = averaging.first_averages(self, plan.for_torch)
            torch_update(self, self._rule, plan.for_torch, clip)
            plan.changes += [(param, {AVERAGE: average}) for param, average in firsts.items()]
        with uninterrupted() if plan.changes or plan.alone or unaveraged else nullcontext():
            for param, changes in plan.changes:
                state = self.state[param]
                self._new_averages += (
                    changes.get(AVERAGE) is not None and state.get(AVERAGE) is None
                )
                change(state, changes)
            self._launch(plan, read)
            averaging.move(self, unaveraged)

    @staticmethod
    def _launch(plan: Plan, read: dict[Any, Any]) -> None:
        increment_version(plan.changed())  # or autograd would not notice the writes
        for launch in plan.launches:
            launch.batch.update(read[launch.group_number, False])
        for tables, group_number, _ in plan.sparse.launches if plan.sparse else ():
            tables.update(read[group_number, True])
        for work in plan.alone:
            alone.update(work, read[reading(work)])

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            options.check(param_group)
        super().add_param_group(param_group)
        if "seed" in param_group:
            param_group["seed"] = options.undrawn(param_group["seed"])
        if hasattr(self, "_rule"):  # or the constructor is still running
            wrappers.look_out(self)

    def state_dict(self) -> dict[str, Any]:
        """torch's state dict. A group that uses our options also holds them, and a version."""

        def finish(_: Any, state_dict: dict[str, Any]) -> None:
            saving.finish(self._rule, self.param_groups, state_dict)

        with self.register_state_dict_post_hook(finish, prepend=True):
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
        self._seeder.resume(self.param_groups, self.state, self._sharers())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_shard_group": self._shard_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "defaults" in state:  # a new copy, and not a call from `load_state_dict`
            self._fill_in_attributes()
            for group in filter(options.draws_noise, self.param_groups if self.state else ()):
                group.setdefault("seed", 0)
