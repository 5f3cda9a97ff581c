"""Bodies that are made of others."""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..cache import State
from ..kernels.elements import added, apply
from ..planning import Planner, Room
from ..reference import Context
from .norm import Norm

if TYPE_CHECKING:
    from ..description import Body, Description


class Normed(NamedTuple):
    """after(body(before(x)))"""

    body: "Body"
    after: Norm
    before: Norm | None = None

    def reference(self, x: Tensor, context: Context) -> Tensor:
        x = self.before.reference(x) if self.before else x
        return self.after.reference(self.body.reference(x, context))

    def check(self, name: str, model: "Description") -> None:
        self.body.check(f"{name}.body", model)
        self.after.check(f"{name}.after", model.dim)
        if self.before:
            self.before.check(f"{name}.before", model.dim)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return self.body.states(model, batch, dtype)

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        if self.before:
            self.before.plan(planner, x, x := planner.room(model.dim), planner.rows * model.dim)
        self.body.plan(planner, model, x, out)
        self.after.plan(planner, out, out, planner.rows * model.dim)


class Sum(NamedTuple):
    """first(x) + second(x)"""

    first: "Body"
    second: "Body"

    def reference(self, x: Tensor, context: Context) -> Tensor:
        return self.first.reference(x, context) + self.second.reference(x, context)

    def check(self, name: str, model: "Description") -> None:
        self.first.check(f"{name}.first", model)
        self.second.check(f"{name}.second", model)

    def states(self, model: "Description", batch: int, dtype: torch.dtype) -> list[State]:
        return [state for body in self for state in body.states(model, batch, dtype)]

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        self.first.plan(planner, model, x, out)
        self.second.plan(planner, model, x, other := planner.room(model.dim))
        apply(planner, added, out, other, planner.rows * model.dim)
