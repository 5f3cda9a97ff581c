"""A mixture of experts, which is `MoEFeedForward`'s own function, and any shared expert."""

from typing import NamedTuple

import numpy as np
import torch
from numba import carray, njit, prange

from ...codegen import FLOAT32, Table, elements, floats, pointer, run, threaded, void, within
from ...moe.adapters import Terms
from ...moe.experts import Projections
from ...moe.loops import moe_feed_forward
from ...moe.planning import NO_ROUTES, Gate, Maths, for_scores, plan_call
from ...moe.tasks import GivenRoutes, score, scoring_tasks
from ...quantized.kernels.products import Weights
from ...quantized.low_rank import Term
from ...quantized.planning import NO_WEIGHTS
from ...quantized.tasks import matrices
from ...runtime.scratch import temporaries
from ...runtime.views import NO_INTEGERS
from ..checks import stored
from ..description import Mixture
from ..kernels.stream import SharedJob, shared_kernel
from ..plans import Call, Planner, Step, call
from .feed_forward import plan_feed_forward


class Plan(NamedTuple):
    x: int  # offsets in scratch
    out: int
    rows: int
    dim: int
    gate: Weights
    w1: Weights
    w2: Weights
    w3: Weights
    given: GivenRoutes  # none
    adapters: Table
    layer: Table
    shared: Call  # or none


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def mixture(step_at: int, plan_at: int) -> None:
    scratch, p = pointer(step_at, Step)[0].scratch, pointer(plan_at, Plan)[0]
    x = carray(void(elements(scratch) + p.x), (p.rows, p.dim), np.float32)
    out = carray(void(elements(scratch) + p.out), (p.rows, p.dim), np.float32)
    moe_feed_forward(x, p.gate, p.w1, p.w2, p.w3, p.given, p.adapters, p.layer, scratch, out)
    if p.shared.function:
        call(p.shared, step_at)


class SharedPlan(NamedTuple):
    x: int
    rows: int
    gate: Weights  # or none
    expert: Call
    add: int  # the kernel's address
    job: SharedJob


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def shared_expert(step_at: int, plan_at: int) -> None:
    scratch = pointer(step_at, Step)[0].scratch
    at, rows, weights, expert, add, offsets = pointer(plan_at, SharedPlan)[0]
    x, job = floats(pointer(elements(scratch) + at, FLOAT32)), within(scratch, offsets)
    gate = matrices(weights)
    for task in prange(scoring_tasks(gate, rows)):
        score(gate, x, rows, job.logits, task)
    call(expert, step_at)
    for row in prange(rows):
        run(add, job, row)


def _plan_shared(planner: Planner, layer: Mixture, x: int, out: int) -> Call:
    if not layer.shared:
        return Call(0, NO_INTEGERS)
    gate, result = layer.shared_gate, planner.room(planner.dim)
    plan = SharedPlan(
        x=x,
        rows=planner.rows,
        gate=for_scores(stored(gate), torch.float32, planner.rows) if gate else NO_WEIGHTS,
        expert=plan_feed_forward(planner, layer.shared, x, result),
        add=shared_kernel.address,
        job=SharedJob(out, result, logits=planner.room(1) if gate else 0, width=planner.dim),
    )
    return planner.call(shared_expert, plan)


def plan_mixture(planner: Planner, layer: Mixture, x: int, out: int) -> Call:
    experts, arena, rows, chosen = layer.experts, planner.arena, planner.rows, layer.chosen
    stacks = experts.gate, experts.down, experts.up
    w, gate = Projections(*map(stored, stacks)), Gate(stored(layer.router), layer.renormalize)
    maths = Maths(planner.rounding(experts.gate), experts.activation, experts.limit)
    with temporaries(arena):
        terms = Terms(*(Term.of(stack.low_rank) for stack in stacks)).planned(arena, rows * chosen)
        own = plan_call(
            arena, w, gate, torch.float32, rows, chosen, maths, bool(experts.down.low_rank)
        )
    plan = Plan(
        x=x,
        out=out,
        rows=rows,
        dim=planner.dim,
        gate=own.gate,
        w1=own.w1,
        w2=own.w2,
        w3=own.w3,
        given=NO_ROUTES,
        adapters=planner.table(*terms) if terms.rank else NO_INTEGERS,
        layer=planner.table(own.layer),
        shared=_plan_shared(planner, layer, x, out),
    )
    return planner.call(mixture, plan)
