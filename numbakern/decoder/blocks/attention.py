"""Causal attention with rotary positions, over the cache."""

from typing import NamedTuple

from numba import njit, prange

from ...codegen import Floats, Singles, Typed, View, inline, pointer, run, threaded, within
from ...runtime.tensors import FORMATS, floats_of
from ..description import Attention, Norm
from ..kernels import decoding, prompts
from ..kernels.heads import AttendJob, Heads
from ..kernels.rotary import RotateJob, rotate_kernel
from ..kernels.stream import NormJob, norm_kernel
from ..plans import Call, Planner, Step, call, norm_job
from ..projections import plan_projections

MAX_DECODED_TOKENS = 4  # of a sequence; more share their keys in the prompt kernel
_NO_WINDOW = (1 << 31) - 1


class HeadNorm(NamedTuple):
    kernel: int
    runs: int  # in a row; 0 for no norm
    job: NormJob


class Room(NamedTuple):
    queries: Singles
    keys: Singles
    values: Singles
    turns: Singles
    mixed: Singles
    partials: Singles


class Plan(NamedTuple):
    inputs: Call  # the projections before
    output: Call  # and after
    query_norm: HeadNorm
    key_norm: HeadNorm
    shelf: int  # its number
    rows: int
    tokens: int
    key_heads: int
    group: int
    half: int
    scale: float
    window: int
    sinks: Floats
    splits: int
    rotate: int  # the addresses of kernels, and their numbers of tasks
    attend: int
    attend_tasks: int
    merge: int
    merge_tasks: int
    room: Room


@inline
def _normalise(norm: HeadNorm, scratch: View, row: int) -> None:
    for task in range(row * norm.runs, (row + 1) * norm.runs):
        run(norm.kernel, within(scratch, norm.job), task)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def attention(step_at: int, plan_at: int) -> None:
    step, plans = pointer(step_at, Step)[0], pointer(plan_at, Plan)
    plan, scratch = plans[0], step.scratch
    room, shelf = within(scratch, plan.room), step.shelves + plan.shelf
    heads = Heads(room.queries, shelf, step.past, plan.tokens, plan.key_heads, plan.group)
    turning = RotateJob(heads, room.keys, room.values, room.turns, plan.half, plan.scale)
    attending = AttendJob(
        heads=heads,
        window=plan.window,
        mask=step.mask,
        mask_stride=step.mask_stride,
        sinks=plan.sinks,
        out=room.mixed,
        splits=plan.splits,
        partials=room.partials,
    )
    call(plan.inputs, step_at)
    for row in prange(plan.rows):
        _normalise(plans[0].query_norm, scratch, row)
        _normalise(plans[0].key_norm, scratch, row)
        run(plans[0].rotate, turning, row)
    for task in prange(plan.attend_tasks):
        run(plans[0].attend, attending, task)
    for task in prange(plan.merge_tasks):
        run(plans[0].merge, attending, task)
    call(plan.output, step_at)


def _head_norm(norm: Norm | None, at: int, width: int) -> HeadNorm:
    if norm is None:
        return HeadNorm(0, 0, NormJob(0, 0, 0, 0.0, Typed(), 0.0, 0, 0.0, 0, 0, 0))
    return HeadNorm(norm_kernel.address, width // len(norm.weight), norm_job(norm, at, at))


def plan_attention(planner: Planner, layer: Attention, x: int, out: int) -> Call:
    model, shape, rows, width = planner.model, planner.shape, planner.rows, planner.model.head_dim
    query_width, key_width = len(layer.query.weight), len(layer.key.weight)
    key_heads, group = key_width // width, query_width // key_width
    format, is_decoding = FORMATS[shape.cache_dtype], shape.tokens <= MAX_DECODED_TOKENS
    room = Room(
        queries=planner.room(query_width),
        keys=planner.room(key_width),
        values=planner.room(key_width),
        turns=planner.turns,
        mixed=planner.room(query_width),
        partials=planner.room(
            is_decoding * shape.splits * key_heads * group * (width + decoding.STATE)
        ),
    )
    if is_decoding:
        attend, tasks = decoding.decode_kernel(format, width), rows * key_heads * shape.splits
    else:
        parts = -(-shape.tokens * group // prompts.QUERIES)
        attend, tasks = prompts.prompt_kernel(format, width), shape.batch * key_heads * parts
    plan = Plan(
        inputs=plan_projections(planner, x, (layer.query, layer.key, layer.value), room[:3]),
        output=plan_projections(planner, room.mixed, [layer.out], [out]),
        query_norm=_head_norm(layer.query_norm, room.queries, query_width),
        key_norm=_head_norm(layer.key_norm, room.keys, key_width),
        shelf=planner.attentions,
        rows=rows,
        tokens=shape.tokens,
        key_heads=key_heads,
        group=group,
        half=width // 2,
        scale=width**-0.5 if layer.scale is None else layer.scale,
        window=min(layer.window or _NO_WINDOW, _NO_WINDOW),
        sinks=floats_of(layer.sinks),
        splits=shape.splits,
        rotate=rotate_kernel(format, model.rotates_neighbours).address,
        attend=attend.address,
        attend_tasks=tasks,
        merge=decoding.merge_kernel(width).address if is_decoding else 0,
        merge_tasks=rows * key_heads * is_decoding,
        room=room,
    )
    planner.attentions += 1
    return planner.call(attention, plan)
