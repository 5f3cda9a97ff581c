"""What a `prange` does with weights: how many tasks a job has, and one of them.

Each hands its arguments to the kernel that the weights' `Reading` names for their format.
"""

from ..codegen import (
    FLOAT32,
    INT8,
    INT64,
    Bytes,
    Floats,
    Pointer,
    Singles,
    Table,
    View,
    elements,
    floats,
    inline,
    pointer,
    records_in,
    run,
)
from .kernels.low_rank import LowRankJob, Rows
from .kernels.packing import PackJob
from .kernels.products import BATCH_WORDS, Batch, MatmulJob, Matrices, Reading, Slots, Weights
from .kernels.spans import SPAN
from .kernels.transposed import padded
from .low_rank import Term

_padded = inline(padded)


@inline
def matrices(w: Weights) -> Matrices:
    codes, scales, bias, reading = w
    return Matrices(elements(codes), elements(scales), elements(bias), records_in(reading, Reading))


@inline
def dense_slots(batches: Table) -> Slots:
    """Those of `one_matrix`."""
    return Slots(records_in(batches, Batch), len(batches) // BATCH_WORDS, pointer(0, INT64))


@inline
def packing_tasks(w: Matrices, rows: int) -> int:
    return rows * w.reading[0].pack_tasks


@inline
def pack(x: Floats, w: Matrices, packed: Bytes, task: int) -> None:
    """Round a stretch of one row of `x` into the form that meets these weights."""
    how = w.reading[0]
    run(how.pack, PackJob(x, how.layout.channels, packed, how.packed_bytes, how.pack_tasks), task)


@inline
def product_tasks(w: Matrices, slots: Slots) -> int:
    return slots.batch_count * w.reading[0].batch_tasks


@inline
def multiply(w: Matrices, slots: Slots, packed: Bytes, out: Floats, task: int) -> None:
    """For one batch, gather some rows of its matrix, dequantise them in registers, and multiply:
    out[slot, rows] = matrix[rows] @ the slot's packed input.
    """
    how = w.reading[0]
    job = MatmulJob(
        weights=w,
        slots=slots,
        inputs=packed,
        input_stride=how.packed_bytes,
        out=out,
        out_stride=how.layout.rows,
        task_size=how.task_rows,
        tasks_per_batch=how.batch_tasks,
        adds=False,
    )
    run(how.multiply, job, task)


@inline
def transposed_tasks(w: Matrices, slots: Slots) -> int:
    return slots.batch_count * -(-w.reading[0].layout.channels // SPAN)


@inline
def multiply_transposed(
    w: Matrices, slots: Slots, grads: Singles, out: Singles, adds: bool, task: int
) -> None:
    """out[slot, one span] = the slot's row of `grads` @ its matrix. Rows of `out` are `padded`."""
    how = w.reading[0]
    job = MatmulJob(
        weights=w,
        slots=slots,
        inputs=pointer(grads, INT8),
        input_stride=4 * how.layout.rows,
        out=floats(out),
        out_stride=_padded(how.layout.channels),
        task_size=SPAN,
        tasks_per_batch=-(-how.layout.channels // SPAN),
        adds=adds,
    )
    run(how.transposed, job, task)


@inline
def thin_rows(term: Term, scratch: View) -> Pointer:
    return pointer(elements(scratch) + term.thin, FLOAT32)


@inline
def add_term(term: Term, slots: Slots, x: Rows, out: Rows, scratch: View, batch: int) -> None:
    """For one batch: out[slot] += the slot's input @ a.T @ b, if there is such a term."""
    thin = thin_rows(term, scratch)
    if term.narrow:
        run(term.narrow, LowRankJob(term.a, slots, thin, x, 0), batch)
    if term.widen:
        run(term.widen, LowRankJob(term.b, slots, thin, out, 0), batch)
