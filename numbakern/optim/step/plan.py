"""Which launch updates which parameter. A plan is kept for as long as it stays true."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import options, shards
from ..rule import Group, Rule
from .attendance import Attendance
from .batch import Batch
from .members import KernelWork, Member, examine
from .overlap import Written
from .watch import Watch, addresses

States = Mapping[Tensor, Any]


class Launch(NamedTuple):
    batch: Batch
    group_number: int
    spread: shards.Spread
    places: np.ndarray  # of its rows, among the plan's batched parameters


def _settings(rule: Rule, groups: list[Group]) -> list[tuple[Any, ...]]:
    return [
        (
            len(g["params"]),
            rule.moments(g),
            options.precision(g),
            g["differentiable"],
            g.get("capturable"),
        )
        for g in groups
    ]


class Plan:
    """Making or refreshing one checks everything and changes nothing.

    Both follow `attendance`, which must have noted this step's gradients.
    """

    def __init__(
        self,
        rule: Rule,
        groups: list[Group],
        members: Sequence[Member],
        states: States,
        start: float,
        attendance: Attendance,
    ) -> None:
        self._rule, self._start, self._settings = rule, start, _settings(rule, groups)
        self._params = [member.param for member in members]
        self._ids = list(map(id, self._params))
        self.attendance, is_idle = attendance, attendance.is_idle
        for group in groups:
            options.check(group)

        examined = self._examine_all(members, groups, states)
        works = {i: work for i, work in examined.items() if work}
        self._written = Written(list(works.values()))
        shared = self._written.shared(list(works.values()))
        batched = {
            i: w for n, (i, w) in enumerate(works.items()) if n not in shared and w.is_in_place()
        }
        self._positions = list(batched)
        self._uncovered = [i for i in range(len(members)) if i not in examined]
        self._unbatched = {i: members[i] for i in examined if i not in batched}
        self.launches = _launches(list(batched.values()))
        # Rows say whether moments are new, which is true for one step only.
        self._is_reusable = not any(work.is_new for work in batched.values())

        self._watch = Watch(list(batched.values()))
        self._grad_addresses = addresses([w.grad for i, w in batched.items() if not is_idle[i]])
        self._grad_sizes = np.array([work.grad.nbytes for work in batched.values()], np.int64)
        self._versioned = [(i, p) for i, work in batched.items() for p in _written_params([work])]
        self._select(is_idle)
        self._sort_others([examined[i] for i in self._unbatched if not is_idle[i]])
        self.new_state += [(w.member.param, w.new_state) for w in batched.values() if w.new_state]

    def _examine_all(
        self, members: Sequence[Member], groups: list[Group], states: States
    ) -> dict[int, KernelWork | None]:
        """Those with a gradient, and while that varies, the idle ones whose state is ready."""
        examined = {}
        for i, member in enumerate(members):
            if not self.attendance.is_idle[i]:
                examined[i] = self._examine(member, groups, states)
            elif self.attendance.varies:
                with suppress(RuntimeError, TypeError, ValueError):  # no fault until it is stepped
                    work = self._examine(member, groups, states)
                    if not (work and work.new_state):
                        examined[i] = work
        return examined

    def _select(self, is_idle: list[bool]) -> None:
        """Leave the idle parameters out of the launches, and out of all else that a step does."""
        self._is_idle: list[bool] = []  # so that an interrupt here leaves nothing half done
        self._is_active = ~np.frombuffer(bytes(is_idle), bool)[self._positions]
        self._mask = None if self._is_active.all() else self._is_active.tolist()  # for the watch
        for launch in self.launches:
            launch.batch.select(self._is_active[launch.places])
        self._batched = [param for i, param in self._versioned if not is_idle[i]]
        self._others = [member for i, member in self._unbatched.items() if not is_idle[i]]
        self._is_idle = is_idle

    def _examine(self, member: Member, groups: list[Group], states: States) -> KernelWork | None:
        return examine(
            member,
            self._rule,
            groups[member.group_number],
            states.get(member.param, {}),
            self._start,
        )

    def _sort_others(self, examined: list[KernelWork | None]) -> None:
        self.alone = [work for work in examined if work]
        self.for_torch = [m for m, work in zip(self._others, examined, strict=True) if not work]
        self.kernel_groups = {launch.group_number for launch in self.launches}
        self.kernel_groups |= {work.member.group_number for work in self.alone}
        first: dict[int, KernelWork] = {}
        for work in self.alone:  # a parameter that is listed twice has one state
            work.state = first.setdefault(id(work.member.param), work).state
        self.new_state = [(w.member.param, w.new_state) for w in first.values() if w.new_state]

    def changed(self) -> list[Tensor]:
        """The parameters that the kernel will write."""
        return self._batched + _written_params(self.alone)

    def release(self) -> None:
        """Let go of this step's gradients and state."""
        self.alone, self.new_state = [], []

    def refresh(
        self, groups: list[Group], params: list[Tensor], grads: list[Any], states: States
    ) -> bool:
        """Point the plan at this step's gradients. Returns False if it no longer holds."""
        if not (
            self._is_reusable
            and list(map(id, params)) == self._ids
            and _settings(self._rule, groups) == self._settings
        ):
            return False
        if (is_idle := self.attendance.is_idle) != self._is_idle:
            if not all(map(is_idle.__getitem__, self._uncovered)):
                return False
            self._grad_addresses = []
            self._select(is_idle)
        if self._mask and not self.attendance.varies:
            return False  # a new plan will not have to watch them
        if len(self._positions) < len(grads):
            grads = [grads[i] for i in self._positions]
        found = self._watch.grad_addresses(grads, states, self._mask)
        if found is None:
            return False
        if found != self._grad_addresses:
            starts = np.zeros(len(grads), np.int64)
            starts[self._is_active] = found
            if self._written.touches(starts, self._grad_sizes * self._is_active).any():
                return False
            self._grad_addresses = []  # so that an interrupt here leaves no table half done
            for launch in self.launches:
                launch.batch.table["grad"] = starts[launch.places]
            self._grad_addresses = found
        if self._unbatched:
            self._sort_others([self._examine(member, groups, states) for member in self._others])
        return True


def _written_params(works: Iterable[KernelWork]) -> list[Tensor]:
    """A DTensor and its shard count their versions apart."""
    return list({id(p): p for work in works for p in (work.member.param, work.param)}.values())


def _launches(works: list[KernelWork]) -> list[Launch]:
    places = defaultdict(list)
    for place, work in enumerate(works):
        key = work.variant, work.member.group_number, shards.spread(work.member.param)
        places[key].append(place)
    launches = []
    for (variant, group_number, spread), chosen in places.items():
        rows = [works[i].row(works[i].param, works[i].grad) for i in chosen]
        launches.append(Launch(Batch(variant, rows), group_number, spread, np.array(chosen)))
    return launches
