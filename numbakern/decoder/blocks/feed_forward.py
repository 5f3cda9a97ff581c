"""The dense block, and the form of a mixture's experts."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ...moe.activations import ACTIVATIONS, check_activation
from ...moe.kernels.activate import ActivateJob, activate_kernel
from ...moe.reference import activate
from ..cache import State
from ..kernels.elements import TASK_ELEMENTS
from ..planning import Planner, Room
from ..reference import Context
from .linear import Linear, project

if TYPE_CHECKING:
    from ..description import Description


def plan_activation(
    planner: Planner, gate: Room, up: int, width: int, activation: str, limit: float | None = None
) -> None:
    """gate = activation(gate) * up, where `up` may be 0 for none."""
    size = planner.rows * width
    job = ActivateJob(gate, up, size, TASK_ELEMENTS, check_activation(activation, limit))
    planner.each(activate_kernel(ACTIVATIONS[activation]), job, -(-size // TASK_ELEMENTS))


class FeedForward(NamedTuple):
    """down(activation(gate(x)) * up(x)), with the activations of `fused_experts`."""

    gate: Linear
    up: Linear
    down: Linear
    activation: str = "silu"
    limit: float | None = None

    def reference(self, x: Tensor, context: Context) -> Tensor:
        gate, up = self.gate.reference(x), self.up.reference(x)
        return self.down.reference(activate(gate, up, self.activation, self.limit))

    def check(self, name: str, model: "Description", *experts: int) -> None:
        check_activation(self.activation, self.limit)
        inner = self.gate.check(f"{name}.gate", *experts, None, model.dim)[-2]
        self.up.check(f"{name}.up", *experts, inner, model.dim)
        self.down.check(f"{name}.down", *experts, model.dim, inner)

    def states(self, *_: Any) -> list[State]:
        return []

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        inner = self.gate.width
        gate, up = planner.room(inner), planner.room(inner)
        project(planner, x, (self.gate, self.up), (gate, up))
        plan_activation(planner, gate, up, inner, self.activation, self.limit)
        project(planner, gate, [self.down], [out])
