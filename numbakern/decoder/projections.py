"""Linear layers that read the same activations, side by side in the same loops."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import njit, prange

from ..codegen import (
    FLOAT32,
    Floats,
    Pointer,
    Table,
    View,
    elements,
    floats,
    inline,
    pointer,
    records_in,
    run,
    threaded,
)
from ..quantized.kernels.low_rank import Rows
from ..quantized.kernels.products import Slots, Weights
from ..quantized.low_rank import Term
from ..quantized.planning import Form, dense_batches, for_products, one_matrix
from ..quantized.tasks import (
    add_term,
    dense_slots,
    matrices,
    multiply,
    pack,
    packing_tasks,
    product_tasks,
)
from ..runtime.scratch import take
from ..runtime.tensors import floats_of
from ..runtime.views import NO_INTEGERS
from .checks import row_order, stored
from .description import Linear
from .kernels.stream import ReorderJob, reorder_kernel
from .plans import Call, Planner, Step

LOGITS = 0  # in place of a result's offset in scratch


class Projection(NamedTuple):
    weights: Weights
    packs: bool  # unless an earlier one has packed the same form
    packed: int  # the offsets in scratch of that,
    product: int  # of the product, in the order of the stored rows,
    out: int  # and of the result
    order: Table  # of the rows, if they are stored in another
    reorder: int  # then the kernel's address,
    bias: Floats  # which also adds the bias
    term: Term


class Projections(NamedTuple):
    x: int  # its offset in scratch
    rows: int
    batches: Table
    layers: Table  # each a `Projection`
    layer_count: int
    adapted: int  # how many tasks their low-rank terms are, if any has one


@inline
def _singles(scratch: View, offset: int) -> Pointer:
    return pointer(elements(scratch) + offset, FLOAT32)


@inline
def _target(step: Step, offset: int) -> Floats:
    return step.logits if offset == LOGITS else floats(_singles(step.scratch, offset))


@inline
def _multiply(step: Step, layers: Pointer, slots: Slots, task: int) -> None:
    """The layers' tasks are numbered through."""
    while task >= product_tasks(matrices(layers[0].weights), slots):
        task, layers = task - product_tasks(matrices(layers[0].weights), slots), layers + 1
    layer = layers[0]
    packed = elements(step.scratch) + layer.packed
    multiply(matrices(layer.weights), slots, packed, _target(step, layer.product), task)


@inline
def _reorder(scratch: View, layer: Projection, row: int) -> None:
    source, out = _singles(scratch, layer.product), _singles(scratch, layer.out)
    run(
        layer.reorder,
        ReorderJob(source, elements(layer.order), layer.bias, out, len(layer.order)),
        row,
    )


@inline
def _adapt(step: Step, layers: Pointer, slots: Slots, x: Floats, task: int) -> None:
    layer = layers[task // slots.batch_count]
    source, out = Rows(x, layer.term.a.width), Rows(_target(step, layer.out), layer.term.b.width)
    add_term(layer.term, slots, source, out, step.scratch, task % slots.batch_count)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def project(step_at: int, plan_at: int) -> None:
    step, plan = pointer(step_at, Step)[0], pointer(plan_at, Projections)[0]
    layers, slots = records_in(plan.layers, Projection), dense_slots(plan.batches)
    x, tasks = floats(_singles(step.scratch, plan.x)), 0
    for number in range(plan.layer_count):
        w, packed = matrices(layers[number].weights), elements(step.scratch) + layers[number].packed
        for task in prange(packing_tasks(w, plan.rows) * layers[number].packs):
            pack(x, w, packed, task)
        tasks += product_tasks(w, slots)
    for task in prange(tasks):
        _multiply(step, layers, slots, task)
    for number in range(plan.layer_count):
        for row in prange(plan.rows * (layers[number].reorder != 0)):
            _reorder(step.scratch, layers[number], row)
    for task in prange(plan.adapted):
        _adapt(step, layers, slots, x, task)


def plan_projections(
    planner: Planner, x: int, layers: Sequence[Linear], outs: Sequence[int], rows: int | None = None
) -> Call:
    """Of the first `rows` of x, which by default are all."""
    rows, projections = rows or planner.rows, []
    packed: dict[Form, int] = {}
    for layer, out in zip(layers, outs, strict=True):
        weights, rounding, order = stored(layer), planner.rounding(layer), row_order(layer)
        if packs := (form := rounding.form(weights.format)) not in packed:
            packed[form] = take(planner.arena, rows * form.row_bytes(weights.shape[1]))
        if is_reordered := order is not None:
            weights = weights._replace(bias=None)
        projection = Projection(
            weights=for_products([weights], rounding, rows, dense_batches(rows))[0],
            packs=packs,
            packed=packed[form],
            product=planner.room(len(layer.weight)) if is_reordered else out,
            out=out,
            order=NO_INTEGERS if order is None else np.array(order.tolist(), np.int64),
            reorder=reorder_kernel.address if is_reordered else 0,
            bias=floats_of(layer.bias),
            term=Term.of(layer.low_rank).planned(planner.arena, rows),
        )
        projections.append(projection)
    adapted = len(layers) * dense_batches(rows) * any(layer.low_rank for layer in layers)
    plan = Projections(x, rows, one_matrix(rows), planner.table(*projections), len(layers), adapted)
    return planner.call(project, plan)
