"""The part of a plan that covers sparse gradients."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..step.members import KernelWork, Member
from ..step.overlap import Written
from ..step.watch import Watch
from . import gradients
from .gradients import Rows
from .tables import Tables


class TablesLaunch(NamedTuple):
    tables: Tables
    group_number: int
    places: list[int]  # of its tables, among the plan's


def _kind(grad: Tensor) -> Any:
    return gradients.is_on_cpu(grad) and (grad.dtype, grad.shape, grad.sparse_dim())


class SparsePlan:
    def __init__(self, works: list[KernelWork], written: Written) -> None:
        self.members: list[Member] = [work.member for work in works]
        self._kinds = [_kind(work.grad) for work in works]
        self._watch, self._written = Watch(works), written
        places = defaultdict(list)
        for place, work in enumerate(works):
            places[work.variant, work.member.group_number].append(place)
        self.launches = []
        for (variant, group_number), chosen in places.items():
            entries = [
                works[i].entry(works[i].param, works[i].grad, works[i].state) for i in chosen
            ]
            self.launches.append(TablesLaunch(Tables(variant, entries), group_number, chosen))

    def holds(self, states: Mapping[Tensor, Any]) -> bool:
        for member, kind in zip(self.members, self._kinds, strict=True):
            if (grad := member.param.grad) is not None and _kind(grad) != kind:
                return False
        return self._watch.is_written_unchanged(states)

    def _apart(self, grads: list[Rows | None]) -> list[Rows | None]:
        """With copies, if any of them lies in memory that the step writes."""
        read = [(t.data_ptr(), t.nbytes) for grad in grads if grad for t in grad]
        if not read or not self._written.touches(*np.array(read, np.int64).T).any():
            return grads
        return [grad and Rows(grad.indices.clone(), grad.values.clone()) for grad in grads]

    def take_gradients(self) -> None:
        """Check and group them. This changes no tensor."""
        grads = self._apart(
            [
                None
                if (grad := member.param.grad) is None
                else gradients.rows_of(member.name, grad)
                for member in self.members
            ]
        )
        for launch in self.launches:
            if (bad := launch.tables.take([grads[i] for i in launch.places])) is not None:
                member: Any = self.members[launch.places[bad]]
                gradients.check_indices(member.name, member.param.grad)
                raise RuntimeError(f"the gradient of {member.name} changed during the step")

    def release(self) -> None:
        for launch in self.launches:
            launch.tables.release()
