"""The parallel loops of one quantised matrix: its products with floats, and its own rows."""

import numpy as np
from numba import njit, prange

from ..codegen import (
    INT64,
    Table,
    View,
    elements,
    floats,
    hold_team,
    keep_failure,
    run,
    stack,
    threaded,
)
from .kernels.expand import ExpandJob
from .kernels.products import Weights
from .tasks import (
    dense_slots,
    matrices,
    multiply,
    multiply_transposed,
    pack,
    packing_tasks,
    product_tasks,
    transposed_tasks,
)

Array = np.ndarray


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def linear(x: Array, weights: Weights, batches: Table, scratch: View, out: Array) -> None:
    """out [T, N] = x [T, K] @ weights.T + bias"""
    hold_team(x.size * out.shape[1])
    w, slots, packed = matrices(weights), dense_slots(batches), elements(scratch)
    source, target = floats(x), floats(out)
    for task in prange(packing_tasks(w, len(x))):
        pack(source, w, packed, task)
    for task in prange(product_tasks(w, slots)):
        multiply(w, slots, packed, target, task)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def linear_transposed(grad: Array, weights: Weights, batches: Table, out: Array) -> None:
    """out [T, padded K] = grad [T, N] @ weights, in float32."""
    hold_team(grad.size * out.shape[1])
    w, slots, grads, sums = matrices(weights), dense_slots(batches), elements(grad), elements(out)
    for task in prange(transposed_tasks(w, slots)):
        multiply_transposed(w, slots, grads, sums, False, task)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def look_up(ids: Table, weights: Weights, expand: int, out: Array) -> int:
    """out[i] = weights[ids[i]]. Returns 0, or 1 more than the place of an id that has no row."""
    hold_team(4 * out.size)
    job, failure = ExpandJob(matrices(weights), elements(ids), floats(out)), stack(INT64, 1)
    failure[0] = 0
    for i in prange(len(ids)):
        keep_failure(failure, run(expand, job, i))
    return failure[0]
