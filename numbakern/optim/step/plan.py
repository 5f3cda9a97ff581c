"""Which launch updates which parameter. A plan is kept for as long as it stays true."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import options, shards
from ..options import Group
from ..rule import Rule
from ..sparse.plan import SparsePlan
from .batch import Batch
from .idle import IdleParameters
from .members import KernelWork, Member, examine
from .overlap import Written
from .watch import States, Watch, addresses

Reading = tuple[int, bool]  # of hyperparameters: a group's number, and whether for sparse rows
_SETTINGS = (*options.Precision._fields, "differentiable", "capturable")


class Launch(NamedTuple):
    batch: Batch
    group_number: int
    spread: shards.Spread
    places: np.ndarray  # of its entries, among the plan's batched parameters


def _settings(groups: list[Group]) -> list[tuple[Any, ...]]:
    return [(len(g["params"]), g.get("ema_decay") is None, *map(g.get, _SETTINGS)) for g in groups]


def reading(work: KernelWork) -> Reading:
    return work.member.group_number, work.variant.is_sparse


class Plan:
    """Making or refreshing one checks everything and changes nothing.

    Both follow `idle`, which must have noted this step's gradients.
    """

    def __init__(
        self,
        rule: Rule,
        groups: list[Group],
        members: Sequence[Member],
        states: States,
        start: float,
        idle: IdleParameters,
    ) -> None:
        self._rule, self._start, self._settings = rule, start, _settings(groups)
        self._members = members
        self._ids = [id(member.param) for member in members]
        # Of every parameter, with a gradient or not, so that all ranks have the same.
        self.spreads = list(dict.fromkeys([None, *(shards.spread(m.param) for m in members)]))
        self.idle, is_idle = idle, idle.is_idle
        for group in groups:
            options.check(group)
        self.averages = any(group.get("ema_decay") is not None for group in groups)

        examined = self._examine_all(members, groups, states)
        works = {i: work for i, work in examined.items() if work}
        self._written = Written(list(works.values()))
        shared = self._written.shared(list(works.values()))
        in_place = {
            i: w for n, (i, w) in enumerate(works.items()) if n not in shared and w.is_in_place()
        }
        batched = {i: work for i, work in in_place.items() if not work.variant.is_sparse}
        tables = [work for work in in_place.values() if work.variant.is_sparse]
        self._positions = list(batched)
        self._uncovered = [i for i in range(len(members)) if i not in examined]
        self._unbatched = {i: members[i] for i in examined if i not in in_place}
        self._updates = {reading(work): work.variant.update for work in in_place.values()}
        self.launches = _launches(list(batched.values()))
        self.sparse = SparsePlan(tables, self._written) if tables else None
        # Entries say whether slots are new, which is true for one step only.
        self._is_reusable = not any(work.is_new for work in in_place.values())

        self._watch = Watch(list(batched.values()))
        self._grad_addresses = addresses([w.grad for i, w in batched.items() if not is_idle[i]])
        self._grad_sizes = np.array([work.grad.nbytes for work in batched.values()], np.int64)
        self._versioned = [(i, p) for i, work in in_place.items() for p in _written_params([work])]
        self._select(is_idle)
        self.hyperparameters: dict[Reading, list[float]] = {}
        self._read(groups)
        self._sort_others([examined[i] for i in self._unbatched if not is_idle[i]], groups)
        self.changes += [(w.member.param, w.changes) for w in in_place.values() if w.changes]

    def _examine_all(
        self, members: Sequence[Member], groups: list[Group], states: States
    ) -> dict[int, KernelWork | None]:
        """Those with a gradient, and while that varies, the idle ones whose state is ready."""
        examined = {}
        for i, member in enumerate(members):
            if not self.idle.is_idle[i]:
                examined[i] = self._examine(member, groups, states)
            elif self.idle.varies:
                with suppress(RuntimeError, TypeError, ValueError):  # no fault until it is stepped
                    work = self._examine(member, groups, states)
                    if not (work and work.changes):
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
        self._idle = list(compress(self._members, is_idle)) if self.averages else []
        self._is_idle = is_idle

    def _examine(self, member: Member, groups: list[Group], states: States) -> KernelWork | None:
        return examine(
            member,
            self._rule,
            groups[member.group_number],
            states.get(member.param, {}),
            self._start,
        )

    def _read(self, groups: list[Group]) -> bool:
        """Take this step's hyperparameters. Returns False if they need other kernels."""
        for key, planned in self._updates.items():
            update, self.hyperparameters[key] = self._rule.read(groups[key[0]], key[1])
            if update is not planned:
                return False
        return True

    def _sort_others(self, examined: list[KernelWork | None], groups: list[Group]) -> None:
        self.alone = [work for work in examined if work]
        self.for_torch = [m for m, work in zip(self._others, examined, strict=True) if not work]
        for number, is_sparse in set(map(reading, self.alone)):
            self.hyperparameters[number, is_sparse] = self._rule.read(groups[number], is_sparse)[1]
        first: dict[int, KernelWork] = {}
        for work in self.alone:  # a parameter that is listed twice has one state
            work.state = first.setdefault(id(work.member.param), work).state
        self.changes = [(w.member.param, w.changes) for w in first.values() if w.changes]

    def changed(self) -> list[Tensor]:
        """The parameters that the kernel will write."""
        return self._batched + _written_params(self.alone) if self.alone else self._batched

    def unaveraged(self) -> list[Member]:
        """Those whose average no kernel of this step moves."""
        sparse = [work.member for work in self.alone if work.variant.is_sparse]
        sparse += self.sparse.members if self.sparse else []
        return list({id(m.param): m for m in (*self._idle, *sparse, *self.for_torch)}.values())

    def release(self) -> None:
        """Let go of this step's gradients and state."""
        self.alone, self.changes = [], []
        if self.sparse:
            self.sparse.release()

    def refresh(
        self, groups: list[Group], params: list[Tensor], grads: list[Any], states: States
    ) -> bool:
        """Point the plan at this step's gradients. Returns False if it no longer holds."""
        if not (
            self._is_reusable
            and list(map(id, params)) == self._ids
            and _settings(groups) == self._settings
            and (self.sparse is None or self.sparse.holds(states))
            and self._read(groups)
        ):
            return False
        if (is_idle := self.idle.is_idle) != self._is_idle:
            if not all(map(is_idle.__getitem__, self._uncovered)):
                return False
            self._grad_addresses = []
            self._select(is_idle)
        if self._mask and not self.idle.varies:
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
            self._sort_others([self._examine(m, groups, states) for m in self._others], groups)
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
        entries = [works[i].entry(works[i].param, works[i].grad, works[i].state) for i in chosen]
        launches.append(Launch(Batch(variant, entries), group_number, spread, np.array(chosen)))
    return launches
