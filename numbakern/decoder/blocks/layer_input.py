"""Gemma 4's embeddings for each layer, which come into the stream through a gate."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ...moe.activations import check_activation
from ...moe.reference import activate
from ..cache import State
from ..kernels.elements import added, apply, copy_runs, runs
from ..planning import Planner, Room
from ..reference import Context
from .feed_forward import plan_activation
from .linear import Linear, look_up, project
from .norm import Norm

if TYPE_CHECKING:
    from ..description import Description


class LayerInputs(NamedTuple):
    """gain * (table[ids] + norm(projection(embedding[ids]))), for all layers side by side."""

    table: Tensor  # [vocabulary, layers * width]
    projection: Linear
    norm: Norm  # of each layer's part
    gain: float

    def reference(self, x: Tensor, context: Context) -> Tensor:
        own, usual = (
            functional.embedding(context.ids, table).to(x.dtype)
            for table in (self.table, context.model.embedding)
        )
        return (own + self.norm.reference(self.projection.reference(usual))) * self.gain

    def plan(self, planner: Planner, model: "Description") -> Room:
        width, rows = self.projection.width, planner.rows

        def fill(out: Room) -> None:
            look_up(planner, model.embedding, planner.ids, usual := planner.room(model.dim), rows)
            project(planner, usual, [self.projection], [projected := planner.room(width)])
            self.norm.plan(planner, projected, projected, rows * width)
            look_up(planner, self.table, planner.ids, out, rows)
            apply(planner, added, out, projected, rows * width, self.gain)

        return planner.shared(id(self), width, fill)


class LayerInput(NamedTuple):
    """out(activation(gate(x)) * this layer's part of the inputs)"""

    inputs: LayerInputs
    layer: int
    gate: Linear
    out: Linear
    activation: str

    def reference(self, x: Tensor, context: Context) -> Tensor:
        own = self.inputs.reference(x, context).split(self.gate.width, -1)[self.layer]
        return self.out.reference(activate(self.gate.reference(x), own, self.activation, None))

    def check(self, name: str, model: "Description") -> None:
        table, projection, norm, _ = self.inputs
        tokens, total = Linear(table).check(f"{name}.inputs.table", None, None, may_reorder=False)
        width, _ = self.gate.check(f"{name}.gate", None, model.dim)
        if (
            tokens < len(model.embedding)
            or total % width
            or self.layer not in range(total // width)
        ):
            raise ValueError(f"{name}.inputs.table lacks some tokens, or layer {self.layer!r}")
        projection.check(f"{name}.inputs.projection", total, model.dim)
        norm.check(f"{name}.inputs.norm", width)
        self.out.check(f"{name}.out", model.dim, width)
        check_activation(self.activation, None)

    def states(self, *_: Any) -> list[State]:
        return []

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        inputs, width = self.inputs.plan(planner, model), self.gate.width
        gate, own = planner.room(width), planner.room(width)
        source = runs(planner, inputs, self.inputs.projection.width, [self.layer * width])
        copy_runs(planner, source, runs(planner, own, width, [0]), 1, width)
        project(planner, x, [self.gate], [gate])
        plan_activation(planner, gate, own, width, self.activation)
        project(planner, gate, [self.out], [out])
