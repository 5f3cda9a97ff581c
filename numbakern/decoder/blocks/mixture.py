"""A mixture of experts, which is `MoEFeedForward`'s own function, and any shared expert."""

from collections.abc import Callable
from math import exp
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numba import carray, njit
from torch import Tensor

from ...codegen import (
    LANES,
    Integers,
    Singles,
    Table,
    View,
    exists,
    kernel,
    load,
    multiply_add,
    pointer,
    store,
    threaded,
    void,
)
from ...moe.adapters import Terms
from ...moe.experts import Projections, check_limits
from ...moe.loops import moe_feed_forward
from ...moe.planning import Gate, Maths, plan_call
from ...quantized.formats import FLOAT_FORMATS, INT8
from ...quantized.kernels.products import Weights
from ...quantized.low_rank import Term
from ...runtime.scratch import temporaries
from ...runtime.views import NO_INTEGERS
from ..cache import State
from ..planning import Planner, Room
from ..reference import Context
from ..step import Step
from .feed_forward import FeedForward
from .linear import Linear, project
from .norm import Norm
from .routing import Routing

if TYPE_CHECKING:
    from ..description import Description


class MixtureJob(NamedTuple):
    """The arguments of `moe_feed_forward`."""

    x: Singles
    out: Singles
    rows: int
    dim: int
    gate: Weights
    w1: Weights
    w2: Weights
    w3: Weights
    experts: Integers  # [choices], as are their `weights`
    weights: Singles
    choices: int  # 0 if `gate` is to make them
    adapters: Table
    layer: Table


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def mixture(step_at: int, job_at: int) -> int:
    scratch, j = pointer(step_at, Step)[0].scratch, pointer(job_at, MixtureJob)[0]
    x = carray(void(j.x), (j.rows, j.dim), np.float32)
    out = carray(void(j.out), (j.rows, j.dim), np.float32)
    given = (
        carray(void(j.experts), j.choices, np.int64),
        carray(void(j.weights), j.choices, np.float32),
    )
    return moe_feed_forward(x, j.gate, j.w1, j.w2, j.w3, given, j.adapters, j.layer, scratch, out)


class SharedJob(NamedTuple):
    """out += sigmoid(logit) * shared"""

    out: Singles  # [rows, width]
    shared: Singles
    logits: Singles  # [rows], or null for a share of 1
    width: int


@kernel
def shared_kernel(job: SharedJob, row: int) -> None:
    share = 1 / (1 + exp(-job.logits[row])) if exists(job.logits) else 1.0
    for k in range(0, job.width, LANES):
        at, count = row * job.width + k, job.width - k
        sums = multiply_add(load(job.shared + at, count), share, load(job.out + at, count))
        store(job.out + at, sums, count)


class Mixture(NamedTuple):
    """The `chosen` best experts, by the softmax of the router's logits, and any shared one."""

    router: Linear  # float or int8
    experts: FeedForward  # whose weights and biases are stacks, [E, ...]
    chosen: int
    renormalize: bool = True
    shared: FeedForward | None = None
    shared_gate: Linear | None = None  # [1, D]: the shared expert is weighted by its sigmoid
    all_reduce: Callable[[Tensor], Any] | None = None  # in place, if ranks hold slices of `experts`
    routing: Routing | None = None  # if it is more than the softmax
    norm: Norm | None = None  # of the experts' input, but not the router's

    def reference(self, x: Tensor, context: Context) -> Tensor:
        routing, y = self.routing or Routing(), torch.zeros_like(x)
        picks, weights = routing.reference(self.router, x, self.chosen, self.renormalize)
        x = self.norm.reference(x) if self.norm else x
        for e in picks.unique().tolist():
            own = (stack.of_expert(e) for stack in self.experts[:3])
            expert, tokens = FeedForward._make((*own, *self.experts[3:])), (picks == e).any(-1)
            y[tokens] += expert.reference(x[tokens], context) * weights[picks == e][:, None]
        if self.all_reduce:
            self.all_reduce(y)
        if self.shared:
            share = self.shared_gate.reference(x).sigmoid() if self.shared_gate else 1
            y += share * self.shared.reference(x, context)
        return y

    def check(self, name: str, model: "Description") -> None:
        experts, _ = self.router.check(f"{name}.router", None, model.dim, may_reorder=False)
        format, (codes, *_), _, _ = self.router.stored
        if format not in (INT8, *FLOAT_FORMATS.values()) or not codes.is_contiguous():
            raise ValueError(f"{name}.router.weight must be contiguous, and float or int8")
        if self.router.low_rank:
            raise ValueError(f"{name}.router takes no low_rank; add that to its weight")
        if not 1 <= self.chosen <= experts:
            raise ValueError(f"{name}.chosen is {self.chosen}, but there are {experts} experts")
        self.experts.check(f"{name}.experts", model, experts)
        check_limits(experts, self.experts.gate.weight.shape[1], model.dim, self.chosen)
        if self.routing:
            self.routing.check(f"{name}.routing", experts, self.chosen, model.dim)
        if self.norm:
            self.norm.check(f"{name}.norm", model.dim)
        if self.shared:
            self.shared.check(f"{name}.shared", model)
        if self.shared_gate:
            self.shared_gate.check(f"{name}.shared_gate", 1, model.dim)

    def states(self, *_: Any) -> list[State]:
        return []

    def plan(self, planner: Planner, model: "Description", x: Room, out: Room) -> None:
        routing = self.routing or (Routing() if self.norm else None)
        routes = (
            routing.plan(planner, self.router, x, self.chosen, self.renormalize)
            if routing
            else None
        )
        if self.norm:
            self.norm.plan(planner, x, x := planner.room(model.dim), planner.rows * model.dim)
        with temporaries(planner.arena):
            planner.call(mixture, self._job(planner, x, out, model.dim, routes))
        if all_reduce := self.all_reduce:
            size = 4 * planner.rows * model.dim

            def add_up(scratch: View, _: Any) -> None:
                all_reduce(torch.from_numpy(scratch[out : out + size].view(np.float32)))

            planner.pause(add_up)
        if self.shared:
            shared, logits = planner.room(model.dim), 0
            if self.shared_gate:
                project(planner, x, [self.shared_gate], [logits := planner.room(1)])
            self.shared.plan(planner, model, x, shared)
            planner.each(shared_kernel, SharedJob(out, shared, logits, model.dim), planner.rows)

    def _job(
        self, planner: Planner, x: Room, out: Room, dim: int, routes: tuple[int, int] | None
    ) -> MixtureJob:
        experts, arena, rows, chosen = self.experts, planner.arena, planner.rows, self.chosen
        stacks = experts.gate, experts.down, experts.up
        w = Projections(*(stack.stored for stack in stacks))
        gate = None if routes else Gate(self.router.stored, self.renormalize)
        maths = Maths(experts.gate.rounding(planner), experts.activation, experts.limit)
        terms = Terms(*(Term.of(stack.low_rank) for stack in stacks)).planned(arena, rows * chosen)
        keeps_hidden = bool(experts.down.low_rank)
        own = plan_call(arena, w, gate, torch.float32, rows, chosen, maths, keeps_hidden)
        return MixtureJob(
            x=x,
            out=out,
            rows=rows,
            dim=dim,
            gate=own.gate,
            w1=own.w1,
            w2=own.w2,
            w3=own.w3,
            experts=routes[0] if routes else 0,
            weights=routes[1] if routes else 0,
            choices=rows * chosen if routes else 0,
            adapters=planner.table(*terms) if terms.rank else NO_INTEGERS,
            layer=planner.table(own.layer),
        )
