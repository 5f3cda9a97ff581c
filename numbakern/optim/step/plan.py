"""Which launch updates which parameter. A plan is kept for as long as it stays true."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import options, shards
from ..rule import Group, Rule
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
    """Making or refreshing one checks everything and changes nothing."""

    def __init__(
        self,
        rule: Rule,
        groups: list[Group],
        members: Sequence[Member],
        states: States,
        start: float,
    ) -> None:
        self._rule, self._start, self._settings = rule, start, _settings(rule, groups)
        self._params = [member.param for member in members]
        self._ids = list(map(id, self._params))
        self._has_no_grad = [param.grad is None for param in self._params]
        for group in groups:
            options.check(group)

        active = [i for i, absent in enumerate(self._has_no_grad) if not absent]
        examined = {i: self._examine(members[i], groups, states) for i in active}
        works = {i: work for i, work in examined.items() if work}
        self._written = Written(list(works.values()))
        shared = self._written.shared(list(works.values()))
        batched = {
            i: w for n, (i, w) in enumerate(works.items()) if n not in shared and w.is_in_place()
        }
        self._positions = list(batched)
        self.launches = _launches(list(batched.values()))
        self._others = [members[i] for i in active if i not in batched]
        self._sort_others([examined[i] for i in active if i not in batched])
        self.new_state += [(w.member.param, w.new_state) for w in batched.values() if w.new_state]
        # Rows say whether moments are new, which is true for one step only.
        self._is_reusable = not any(work.is_new for work in batched.values())

        self._batched = _written_params(batched.values())
        self._watch = Watch(list(batched.values()))
        self._grad_addresses = addresses([work.grad for work in batched.values()])
        self._grad_sizes = np.array([work.grad.nbytes for work in batched.values()], np.int64)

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
            and [grad is None for grad in grads] == self._has_no_grad
            and _settings(self._rule, groups) == self._settings
        ):
            return False
        if len(self._positions) < len(grads):
            grads = [grads[i] for i in self._positions]
        found = self._watch.grad_addresses(grads, states)
        if found is None:
            return False
        if found != self._grad_addresses:
            starts = np.array(found, np.int64)
            if self._written.touches(starts, self._grad_sizes).any():
                return False
            self._grad_addresses = []  # so that an interrupt here leaves no table half done
            for launch in self.launches:
                launch.batch.table["grad"] = starts[launch.places]
            self._grad_addresses = found
        if self._others:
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
