"""What an MoE layer's loops are told, and one task of each loop that is not a matmul."""

from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import types

from ..codegen import (
    FLOAT32,
    INT64,
    Bytes,
    Floats,
    Integers,
    Singles,
    Table,
    elements,
    floats,
    inline,
    pointer,
    run,
)
from ..quantized.kernels.products import Batch, Matrices, Slots
from .kernels.activate import ActivateJob
from .kernels.combine import TASK_CHANNELS, CombineJob
from .kernels.router import TOKENS, ChooseJob, LogitsJob
from .kernels.sorting import SortJob

# Each token's experts and their weights, both [T * A], or empty if a gate is to choose.
GivenRoutes = tuple[Table, Annotated[np.ndarray, types.float32[::1]]]


class Routing(NamedTuple):
    experts: int  # that the gate chooses among
    chosen: int
    renormalize: bool
    choose: int  # the kernel's address


class Room(NamedTuple):
    """A layer's scratch memory."""

    logits: Singles  # [T, E], where the values will go
    experts: Integers  # [T, A]
    weights: Singles  # [T, A]
    ends: Integers  # [E + 1]: of each expert's slots
    slot_of: Integers  # [T, A]
    token_of: Integers  # [slots]
    batches: Annotated[Any, Batch]
    x_for_w1: Bytes  # packed
    x_for_w3: Bytes  # the same bytes, unless the layer `packs_twice`
    values: Singles  # see `values_of`
    hidden: Bytes  # packed


class Layer(NamedTuple):
    """The plan of a call, for up to some number of tokens."""

    routing: Routing
    experts: int
    inner: int
    dim: int
    is_gated: bool  # whether it has w3
    packs_twice: bool  # whether that takes another form of input than w1
    keeps_hidden: bool  # in float32, beside w2's results, for an adapter
    limit: float
    sort: int  # the addresses of kernels
    activate: int
    combine: int
    room: Room


@inline
def routes_of(given: GivenRoutes, room: Room) -> tuple[Integers, Singles]:
    experts, weights = given
    return (elements(experts), elements(weights)) if len(experts) else (room.experts, room.weights)


@inline
def is_routed(given: GivenRoutes) -> bool:
    experts, _ = given
    return len(experts) > 0


@inline
def values_of(layer: Layer, room: Room, tokens: int) -> tuple[Floats, Floats, Floats]:
    """The results of w1, w3 and w2 for each slot. The last overwrite those that are done with."""
    second = room.values + tokens * layer.routing.chosen * layer.inner
    up = second if layer.is_gated else pointer(0, FLOAT32)
    return floats(room.values), floats(up), floats(second if layer.keeps_hidden else room.values)


@inline
def scoring_tasks(gate: Matrices, tokens: int) -> int:
    return -(-tokens // TOKENS) * gate.reading[0].batch_tasks


@inline
def score(gate: Matrices, x: Floats, tokens: int, logits: Singles, task: int) -> None:
    run(gate.reading[0].multiply, LogitsJob(x, gate, logits, tokens), task)


@inline
def choose(how: Routing, logits: Singles, experts: Integers, p: Singles, token: int) -> None:
    run(how.choose, ChooseJob(logits, experts, p, how.experts, how.chosen, how.renormalize), token)


@inline
def sort_by_expert(layer: Layer, experts: Integers, tokens: int, room: Room) -> Slots:
    """Their `batch_count` is what `sort_kernel` returns, and so negative for a bad expert."""
    job = SortJob(
        indices=experts,
        tokens=tokens,
        chosen=layer.routing.chosen,
        experts=layer.experts,
        starts=room.ends,
        slot_of=room.slot_of,
        token_of=room.token_of,
        batches=room.batches,
    )
    return Slots(room.batches, run(layer.sort, job, 0), room.token_of)


@inline
def own_rows(slots: Slots) -> Slots:
    """For inputs that have a row for each slot, not for each token."""
    return Slots(slots.batches, slots.batch_count, pointer(0, INT64))


@inline
def activate(layer: Layer, w2: Matrices, gated: Floats, up: Floats, task: int) -> None:
    """In place of `gated`, the stretch that the same task then packs for w2."""
    gate, up = pointer(gated, FLOAT32), pointer(up, FLOAT32)
    job = ActivateJob(gate, up, layer.inner, w2.reading[0].pack_channels, layer.limit)
    run(layer.activate, job, task)


@inline
def combining_tasks(layer: Layer, tokens: int) -> int:
    return tokens * -(-layer.dim // TASK_CHANNELS)


@inline
def combine(
    layer: Layer,
    results: Floats,
    stride: int,
    slot_of: Integers,
    p: Singles,
    out: Floats,
    task: int,
) -> None:
    sums, chosen = pointer(results, FLOAT32), layer.routing.chosen
    run(layer.combine, CombineJob(sums, stride, slot_of, p, out, chosen, layer.dim), task)
