"""The parallel loops of the experts' backward pass. It recomputes the first projections, so nothing
large is saved. A low-rank term adds to its matrix's product in both directions, and its factors get
gradients.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from ..codegen import (
    FLOAT32,
    Integers,
    Table,
    View,
    elements,
    floats,
    hold_team,
    inline,
    pointer,
    records_in,
    run,
    threaded,
    within,
)
from ..quantized.kernels.low_rank import TASK_CHANNELS, Factor, LowRankJob, Rows
from ..quantized.kernels.products import Slots, Weights
from ..quantized.low_rank import Term
from ..quantized.tasks import (
    add_term,
    matrices,
    multiply,
    multiply_transposed,
    pack,
    packing_tasks,
    product_tasks,
    thin_rows,
    transposed_tasks,
)
from .kernels.activate import ActivateBackJob, BiasBackJob
from .tasks import (
    GivenRoutes,
    Layer,
    combine,
    combining_tasks,
    own_rows,
    routes_of,
    sort_by_expert,
    values_of,
)

Array = np.ndarray


class Backward(NamedTuple):
    """The plan of a call."""

    layer: Layer  # whose `activate` is the activation's slope
    bias_back: int  # the kernel's address, if w2 has a bias
    sums: int  # in scratch: for each slot, the gradient of its hidden values, and later that of x
    hidden_stride: int  # of those
    x_stride: int


class Trained(NamedTuple):
    """An adapter beside one matrix. It is all zeros if there is none."""

    forward: Term
    back: Term  # grads @ b.T @ a
    a_grad: Factor
    b_grad: Factor
    outer: int  # the kernel's address


@inline
def _outer_tasks(grad: Factor, experts: int) -> int:
    return experts * -(-grad.width // TASK_CHANNELS)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def add_factor_grads(
    trained: Table,
    number: int,
    inputs: tuple[Slots, Rows],
    grads: tuple[Slots, Rows],
    ends: Integers,
    experts: int,
    scratch: View,
) -> None:
    """Of adapter `number`, from its matrix's inputs and the gradients of its results."""
    one = records_in(trained, Trained)[number]
    (input_slots, input_rows), (grad_slots, grad_rows) = inputs, grads
    to_a = LowRankJob(one.a_grad, input_slots, thin_rows(one.back, scratch), input_rows, ends)
    to_b = LowRankJob(one.b_grad, grad_slots, thin_rows(one.forward, scratch), grad_rows, ends)
    for task in prange(_outer_tasks(one.a_grad, experts)):
        run(one.outer, to_a, task)
    for task in prange(_outer_tasks(one.b_grad, experts)):
        run(one.outer, to_b, task)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def moe_backward(
    grad: Array,  # float32 [T, D]
    x: Array,  # [T, D]
    stack1: Weights,
    stack2: Weights,
    stack3: Weights,
    given: GivenRoutes,
    adapters: Table,  # a `Trained` for each of w1, w2 and w3, or none
    plan: Table,  # a `Backward`
    scratch: View,
    x_grad: Array,  # [T, D]
    p_grad: Array,  # float32 [T, A]
) -> int:
    """Returns 0, or 1 more than the place of an expert that does not exist."""
    layer, bias_back, sums_at, hidden_stride, x_stride = records_in(plan, Backward)[0]
    tokens, experts, chosen = len(x), layer.experts, layer.routing.chosen
    inner, dim = layer.inner, layer.dim
    hold_team(tokens * chosen * 5 * inner * dim)
    w1, w2, w3 = matrices(stack1), matrices(stack2), matrices(stack3)
    room = within(scratch, layer.room)
    (gated, up, _), trained = values_of(layer, room, tokens), records_in(adapters, Trained)
    sums, y_grad = pointer(elements(scratch) + sums_at, FLOAT32), elements(grad)
    xs, y_grads = Rows(floats(x), dim), Rows(floats(grad), dim)
    hidden, x_grads = Rows(floats(sums), hidden_stride), Rows(floats(sums), x_stride)

    indices, p = routes_of(given, room)
    slots = sort_by_expert(layer, indices, tokens, room)
    if slots.batch_count < 0:
        return -slots.batch_count
    own, adapted = own_rows(slots), slots.batch_count if len(adapters) else 0

    # Forward through w1 and w3, and backward through w2.
    for task in prange(packing_tasks(w1, tokens)):
        pack(xs.values, w1, room.x_for_w1, task)
    for task in prange(packing_tasks(w3, tokens) * layer.packs_twice):
        pack(xs.values, w3, room.x_for_w3, task)
    for task in prange(product_tasks(w1, slots)):
        multiply(w1, slots, room.x_for_w1, gated, task)
        if layer.is_gated:
            multiply(w3, slots, room.x_for_w3, up, task)
    for task in prange(transposed_tasks(w2, slots)):
        multiply_transposed(w2, slots, y_grad, sums, False, task)
    for batch in prange(adapted):
        add_term(trained[0].forward, slots, xs, Rows(gated, inner), scratch, batch)
        add_term(trained[2].forward, slots, xs, Rows(up, inner), scratch, batch)
        add_term(trained[1].back, slots, y_grads, hidden, scratch, batch)

    # They meet at the activation. `gated` and `up` become gradients, and `sums` the hidden values.
    slopes = ActivateBackJob(
        gate=pointer(gated, FLOAT32),
        up=pointer(up, FLOAT32),
        grad=sums,
        grad_stride=hidden_stride,
        slot_of=room.slot_of,
        weights=p,
        weight_grads=elements(p_grad),
        inner=inner,
        limit=layer.limit,
    )
    biases = BiasBackJob(y_grad, indices, w2, elements(p_grad), experts, chosen, dim)
    for choice in prange(tokens * chosen):
        run(layer.activate, slopes, choice)
        if bias_back:
            run(bias_back, biases, choice)
    for batch in prange(adapted):  # which only narrows
        add_term(trained[1].forward, own, hidden, hidden, scratch, batch)
    if adapted:
        add_factor_grads(adapters, 1, (own, hidden), (slots, y_grads), room.ends, experts, scratch)

    # Backward through w1 and then w3, to x.
    for is_up in range(1 + layer.is_gated):
        w, grads = w3 if is_up else w1, Rows(up if is_up else gated, inner)
        for task in prange(transposed_tasks(w, own)):
            multiply_transposed(w, own, pointer(grads.values, FLOAT32), sums, is_up > 0, task)
        for batch in prange(adapted):
            add_term(trained[2 * is_up].back, own, grads, x_grads, scratch, batch)
        if adapted:
            add_factor_grads(
                adapters, 2 * is_up, (slots, xs), (own, grads), room.ends, experts, scratch
            )
    out = floats(x_grad)
    for task in prange(combining_tasks(layer, tokens)):
        combine(layer, x_grads.values, x_stride, room.slot_of, pointer(0, FLOAT32), out, task)
    return 0
