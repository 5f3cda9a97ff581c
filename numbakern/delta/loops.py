"""The parallel loops of the gated delta rule. All arrays are flat views of float32 tensors."""

import numpy as np
from numba import njit, prange

from ..codegen import elements, hold_team, inline, run, threaded
from .kernels import BackwardJob, ForwardJob, Operands, Sizes

Array = np.ndarray
Arrays = tuple[Array, ...]  # in the order of `Operands`
Counts = tuple[int, int, int, int]  # in the order of `Sizes`


@inline
def _operands(x: Arrays) -> Operands:
    q, k, v, log_decays, rates, memory = x
    return Operands(
        q=elements(q),
        k=elements(k),
        v=elements(v),
        log_decays=elements(log_decays),
        rates=elements(rates),
        memory=elements(memory),
    )


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def delta_forward(kernel: int, counts: Counts, x: Arrays, out: Array) -> None:
    batch, tokens, key_heads, heads = counts
    hold_team(4 * tokens * x[5].size)
    job = ForwardJob(Sizes(batch, tokens, key_heads, heads), _operands(x), elements(out))
    for head in prange(batch * heads):
        run(kernel, job, head)


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def delta_backward(
    kernel: int, counts: Counts, x: Arrays, d_out: Array, d: Arrays, history: Array, stretch: int
) -> None:
    """`history` has a row for each task."""
    batch, tokens, key_heads, heads = counts
    hold_team(4 * tokens * x[5].size)
    sizes, tasks = Sizes(batch, tokens, key_heads, heads), len(history)
    job = BackwardJob(
        sizes, _operands(x), elements(d_out), _operands(d), elements(history), stretch, tasks
    )
    for task in prange(tasks):
        run(kernel, job, task)
