"""The parallel loops of an MoE layer's forward pass, for weights in any format."""

import numpy as np
from numba import njit, prange

from ..codegen import Table, View, elements, floats, hold_team, records_in, threaded, within
from ..quantized.kernels.low_rank import Rows
from ..quantized.kernels.products import Weights
from ..quantized.low_rank import Term
from ..quantized.tasks import add_term, matrices, multiply, pack, packing_tasks, product_tasks
from .tasks import (
    GivenRoutes,
    Layer,
    Routing,
    activate,
    choose,
    combine,
    combining_tasks,
    is_routed,
    own_rows,
    routes_of,
    score,
    scoring_tasks,
    sort_by_expert,
    values_of,
)

Array = np.ndarray


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def moe_feed_forward(
    x: Array,  # [T, D]
    router: Weights,  # [E, D], or none if the routes are `given`
    stack1: Weights,  # [E, I, D]
    stack2: Weights,  # [E, D, I]
    stack3: Weights,  # [E, I, D], or none
    given: GivenRoutes,
    adapters: Table,  # a `Term` for each of w1, w2 and w3, or none
    plan: Table,  # a `Layer`
    scratch: View,
    out: Array,  # [T, D]
) -> int:
    """out[t] = sum(p * w2[e] @ (activation(w1[e] @ x[t]) * (w3[e] @ x[t])) for e, p in routes[t])

    Returns 0, or 1 more than the place of a given expert that does not exist.
    """
    layer, tokens = records_in(plan, Layer)[0], len(x)
    hold_team(tokens * layer.routing.chosen * 3 * layer.inner * layer.dim)
    gate, w1, w2, w3 = matrices(router), matrices(stack1), matrices(stack2), matrices(stack3)
    room, terms = within(scratch, layer.room), records_in(adapters, Term)
    x, out = floats(x), floats(out)
    (experts, p), (gated, up, results) = routes_of(given, room), values_of(layer, room, tokens)

    # Route. A slot is one token at one of its experts, and a batch is some slots of one expert.
    for task in prange(scoring_tasks(gate, tokens)):
        score(gate, x, tokens, room.logits, task)
    for token in prange(tokens * (not is_routed(given))):
        choose(layer.routing, room.logits, experts, p, token)
    slots = sort_by_expert(layer, experts, tokens, room)
    if slots.batch_count < 0:
        return -slots.batch_count
    adapted = slots.batch_count if len(adapters) else 0

    # Gather each batch's expert, dequantise it in registers, and multiply.
    for task in prange(packing_tasks(w1, tokens)):
        pack(x, w1, room.x_for_w1, task)
    for task in prange(packing_tasks(w3, tokens) * layer.packs_twice):
        pack(x, w3, room.x_for_w3, task)
    for task in prange(product_tasks(w1, slots)):
        multiply(w1, slots, room.x_for_w1, gated, task)
        if layer.is_gated:
            multiply(w3, slots, room.x_for_w3, up, task)
    for batch in prange(adapted):
        add_term(terms[0], slots, Rows(x, layer.dim), Rows(gated, layer.inner), scratch, batch)
        add_term(terms[2], slots, Rows(x, layer.dim), Rows(up, layer.inner), scratch, batch)

    # Activate, and go through w2 in the same way.
    slots = own_rows(slots)
    for task in prange(packing_tasks(w2, tokens * layer.routing.chosen)):
        activate(layer, w2, gated, up, task)
        pack(gated, w2, room.hidden, task)
    for task in prange(product_tasks(w2, slots)):
        multiply(w2, slots, room.hidden, results, task)
    for batch in prange(adapted):
        add_term(
            terms[1], slots, Rows(gated, layer.inner), Rows(results, layer.dim), scratch, batch
        )

    # Combine each token's slots.
    for task in prange(combining_tasks(layer, tokens)):
        combine(layer, results, layer.dim, room.slot_of, p, out, task)
    return 0


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def route(x: Array, router: Weights, plan: Table, logits: Array, routes: GivenRoutes) -> None:
    """The first two loops, for autograd: fill `logits` [T, E] and `routes`, by a `Routing`."""
    hold_team(x.size * logits.shape[1] * 4)
    routing, tokens, gate, x = records_in(plan, Routing)[0], len(x), matrices(router), floats(x)
    indices, weights = routes
    scores, experts, p = elements(logits), elements(indices), elements(weights)
    for task in prange(scoring_tasks(gate, tokens)):
        score(gate, x, tokens, scores, task)
    for token in prange(tokens):
        choose(routing, scores, experts, p, token)
