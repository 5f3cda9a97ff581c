"""down(activation(gate(x)) * up(x))"""

from typing import NamedTuple

from numba import njit, prange

from ...codegen import pointer, run, threaded, within
from ...moe.activations import ACTIVATIONS, check_activation
from ...moe.kernels.activate import ActivateJob, activate_kernel
from ..description import FeedForward
from ..plans import Call, Planner, Step, call
from ..projections import plan_projections

TASK_ELEMENTS = 2048


class Plan(NamedTuple):
    gate_and_up: Call
    activate: int
    job: ActivateJob  # of all rows as one
    down: Call


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def feed_forward(step_at: int, plan_at: int) -> None:
    gate_and_up, activate, offsets, down = pointer(plan_at, Plan)[0]
    job = within(pointer(step_at, Step)[0].scratch, offsets)
    call(gate_and_up, step_at)
    for task in prange(-(-job.width // job.task_width)):
        run(activate, job, task)
    call(down, step_at)


def plan_feed_forward(planner: Planner, layer: FeedForward, x: int, out: int) -> Call:
    inner, limit = len(layer.gate.weight), check_activation(layer.activation, layer.limit)
    gate, up = planner.room(inner), planner.room(inner)
    plan = Plan(
        gate_and_up=plan_projections(planner, x, (layer.gate, layer.up), (gate, up)),
        activate=activate_kernel(ACTIVATIONS[layer.activation]).address,
        job=ActivateJob(gate, up, planner.rows * inner, TASK_ELEMENTS, limit),
        down=plan_projections(planner, gate, [layer.down], [out]),
    )
    return planner.call(feed_forward, plan)
