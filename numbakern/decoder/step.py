"""One pass of some tokens through a whole model, in one native call with one team of threads."""

from typing import Any, NamedTuple

from numba import njit, prange

from ..codegen import (
    INT8,
    INT64,
    Floats,
    Singles,
    Table,
    View,
    address_of,
    elements,
    floats,
    floats_at,
    hold_team,
    keep_failure,
    pointer,
    records_in,
    run,
    stack,
    threaded,
    within,
)
from ..codegen.formats import DYNAMIC_FORMATS
from ..quantized.kernels.expand import ExpandJob, expand_kernel
from ..quantized.kernels.products import Weights
from ..quantized.planning import viewed
from ..quantized.tasks import matrices
from ..runtime.scratch import bytes_of, temporaries
from ..runtime.tensors import FORMATS, floats_of
from .blocks.attention import plan_attention
from .blocks.feed_forward import plan_feed_forward
from .blocks.mixture import plan_mixture
from .checks import stored
from .description import Attention, Description, FeedForward, Linear, Mixture, Norm, Turns
from .kernels.heads import Shelf
from .kernels.rotary import TurnsJob, look_up_kernel, turns_kernel
from .kernels.stream import NormJob, norm_kernel
from .plans import Call, Planner, Shape, Step, call, norm_job
from .projections import LOGITS, plan_projections

_PLANNERS: dict[type, Any] = {
    Attention: plan_attention,
    FeedForward: plan_feed_forward,
    Mixture: plan_mixture,
}


class Stage(NamedTuple):
    """A block, or the head. The norm first adds the last block's result to the residual stream."""

    rows: int
    norm: NormJob
    body: Call


class Room(NamedTuple):
    embedded: Singles
    turns: Singles


class Model(NamedTuple):
    rows: int
    work: int
    embedding: Weights
    frequencies: Floats
    half: int  # of a head's width
    rotary_gain: float
    logits_format: int
    expand: int  # the addresses of kernels
    turn: int
    normalise: int
    stages: Table
    stage_count: int
    room: Room


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def decode(
    ids: Table,
    positions: Table,
    mask: View,  # [B, mask_stride], or empty
    mask_stride: int,
    shelves: Table,
    past: int,
    plan: Table,
    scratch: View,
    logits: View,
) -> int:
    """Returns 0, or 1 more than the place of an id that has no embedding."""
    model = records_in(plan, Model)[0]
    hold_team(model.work)
    room, step, failure = within(scratch, model.room), stack(Step, 1), stack(INT64, 1)
    seen = elements(mask) if len(mask) else pointer(0, INT8)
    out = floats_at(elements(logits), model.logits_format)
    step[0], failure[0] = Step(scratch, past, seen, mask_stride, records_in(shelves, Shelf), out), 0

    embedding = ExpandJob(matrices(model.embedding), elements(ids), floats(room.embedded))
    turning = TurnsJob(
        elements(positions), model.frequencies, model.half, model.rotary_gain, room.turns
    )
    expand, turn, normalise = model.expand, model.turn, model.normalise
    for row in prange(model.rows):
        keep_failure(failure, run(expand, embedding, row))
        run(turn, turning, row)
    for number in range(0 if failure[0] else model.stage_count):
        rows, offsets, body = records_in(model.stages, Stage)[number]
        norm = within(scratch, offsets)
        for row in prange(rows):
            run(normalise, norm, row)
        call(body, address_of(step))
    return failure[0]


class Planned(NamedTuple):
    plan: Table
    scratch_bytes: int
    held: Any


def _planner_of(body: Any) -> Any:
    return next(plan for kind, plan in _PLANNERS.items() if isinstance(body, kind))


def plan_step(model: Description, shape: Shape) -> Planned:
    """Each block leaves its result in `change`, and the next norm adds that to the stream."""
    planner, stages = Planner(model, shape), []
    residual, x, change = (planner.room(planner.dim) for _ in range(3))
    kept, gain = 0, model.embedding_gain

    def adding(norm: Norm) -> NormJob:
        return norm_job(norm, residual, x)._replace(kept=kept, change=change, gain=gain)

    for norm, body, next_gain in model.blocks:
        with temporaries(planner.arena):
            planned = _planner_of(body)(planner, body, x, change)
        stages.append(Stage(planner.rows, adding(norm), planned))
        kept, gain = residual, next_gain
    if rows := shape.batch * shape.kept:
        last = adding(model.norm)._replace(
            out_gain=model.logit_gain, last=shape.kept, of_each=shape.tokens
        )
        stages.append(Stage(rows, last, plan_projections(planner, x, [model.head], [LOGITS], rows)))

    embedding, rotary = stored(Linear(model.embedding)), model.frequencies
    whole = Model(
        rows=planner.rows,
        work=planner.rows * len(model.blocks) * planner.dim**2,
        embedding=viewed(embedding),
        frequencies=floats_of(rotary.table if isinstance(rotary, Turns) else rotary),
        half=model.head_dim // 2,
        rotary_gain=model.rotary_gain,
        logits_format=DYNAMIC_FORMATS.index(FORMATS[model.dtype]),
        expand=expand_kernel(embedding.format).address,
        turn=(look_up_kernel if isinstance(rotary, Turns) else turns_kernel).address,
        normalise=norm_kernel.address,
        stages=planner.table(*stages),
        stage_count=len(stages),
        room=Room(embedded=change, turns=planner.turns),
    )
    return Planned(planner.table(whole), bytes_of(planner.arena), planner.held)
