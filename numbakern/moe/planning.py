"""From checked weights to the arguments of `loops.moe_feed_forward`, for one shape of call."""

from typing import NamedTuple

import numpy as np
import torch
from numba.extending import register_jitable

from ..codegen import Kernel
from ..quantized.kernels.products import BATCH_WORDS, Weights, most_batches
from ..quantized.planning import NO_WEIGHTS, Rounding, for_products, viewed
from ..quantized.stored import Stored
from ..runtime.scratch import Arena, take
from ..runtime.tensors import FORMATS
from ..runtime.threads import threads
from ..runtime.views import NO_INTEGERS
from .activations import ACTIVATIONS, check_activation
from .experts import Projections
from .kernels.activate import activate_kernel
from .kernels.combine import combine_kernel
from .kernels.router import EXPERTS, TOKENS, choose_kernel, logits_kernel
from .kernels.sorting import sort_kernel
from .tasks import Layer, Room, Routing

NO_ROUTES = NO_INTEGERS, np.empty(0, np.float32)


class Gate(NamedTuple):
    weights: Stored  # float or int8, and contiguous
    renormalize: bool


class Maths(NamedTuple):
    """How the experts compute."""

    rounding: Rounding
    activation: str
    limit: float | None


class Call(NamedTuple):
    """The arguments that stay the same from one call to the next."""

    gate: Weights
    w1: Weights
    w2: Weights
    w3: Weights
    layer: Layer


@register_jitable
def task_experts(experts: int, tokens: int, threads: int) -> int:
    """How many logits of a few tokens one task makes: all, if that leaves tasks enough."""
    return experts if -(-tokens // TOKENS) >= 4 * threads else EXPERTS


def for_scores(gate: Stored, dtype: torch.dtype, tokens: int) -> Weights:
    """For `score`, with inputs in `dtype`."""
    kernel, experts = logits_kernel(FORMATS[dtype], FORMATS[gate.codes[0].dtype]), gate.shape[0]
    size = task_experts(experts, tokens, threads())
    return viewed(gate, multiply=kernel.address, task_rows=size, batch_tasks=-(-experts // size))


def routing_by(gate: Gate, chosen: int) -> Routing:
    return Routing(gate.weights.shape[0], chosen, bool(gate.renormalize), choose_kernel.address)


@register_jitable
def lay_out(
    arena: Arena, tokens: int, chosen: int, experts: int, floats: int, packed: tuple[int, int, int]
) -> Room:
    """For so many `floats` in a slot. `packed` has the bytes of a packed row for w1, w2 and w3, and
    0 for w3 if it reads w1's.
    """
    slots, x_for_w1 = tokens * chosen, take(arena, tokens * packed[0])
    values = take(arena, 4 * max(slots * floats, tokens * experts))
    return Room(
        logits=values,
        experts=take(arena, 8 * slots),
        weights=take(arena, 4 * slots),
        ends=take(arena, 8 * (experts + 1)),
        slot_of=take(arena, 8 * slots),
        token_of=take(arena, 8 * slots),
        batches=take(arena, 8 * BATCH_WORDS * most_batches(slots, experts)),
        x_for_w1=x_for_w1,
        x_for_w3=take(arena, tokens * packed[2]) or x_for_w1,
        values=values,
        hidden=take(arena, slots * packed[1]),
    )


def floats_in_a_slot(w: Projections, keeps_hidden: bool) -> int:
    _, inner, dim = w.shape
    return inner + max(inner, dim) if keeps_hidden else max(2 * inner, dim)


def packed_bytes(w: Projections, rounding: Rounding) -> tuple[int, int, int]:
    (_, inner, dim), forms = w.shape, [rounding.form(weights.format) for weights in w.first]
    hidden = rounding.form(w.w2.format).row_bytes(inner)
    return forms[0].row_bytes(dim), hidden, forms[-1].row_bytes(dim) * (forms[0] != forms[-1])


def layer_of(w: Projections, routing: Routing, activate: Kernel, limit: float, room: Room) -> Layer:
    experts, inner, dim = w.shape
    return Layer(
        routing=routing,
        experts=experts,
        inner=inner,
        dim=dim,
        is_gated=bool(w.w3),
        packs_twice=room.x_for_w3 != room.x_for_w1,
        keeps_hidden=False,
        limit=limit,
        sort=sort_kernel.address,
        activate=activate.address,
        combine=combine_kernel.address,
        room=room,
    )


def plan_call(
    arena: Arena,
    w: Projections,
    gate: Gate | None,
    x_dtype: torch.dtype,
    tokens: int,
    chosen: int,
    maths: Maths,
    keeps_hidden: bool,
) -> Call:
    experts, packed = w.shape[0], packed_bytes(w, maths.rounding)
    batches = most_batches(tokens * chosen, experts)
    w1, *w3 = for_products(w.first, maths.rounding, tokens, batches)
    (w2,) = for_products([w.w2], maths.rounding, tokens, batches)
    routing = routing_by(gate, chosen) if gate else Routing(experts, chosen, False, 0)
    room = lay_out(arena, tokens, chosen, experts, floats_in_a_slot(w, keeps_hidden), packed)
    activate = activate_kernel(ACTIVATIONS[maths.activation])
    layer = layer_of(w, routing, activate, check_activation(maths.activation, maths.limit), room)
    scores = for_scores(gate.weights, x_dtype, tokens) if gate else NO_WEIGHTS
    return Call(
        scores, w1, w2, w3[0] if w3 else NO_WEIGHTS, layer._replace(keeps_hidden=keeps_hidden)
    )
