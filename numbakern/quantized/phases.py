"""Adding matmuls to a program: choose the kernels, pack the inputs, and share out the tasks."""

from typing import NamedTuple

import numpy as np

from ..codegen import FLOAT32, TARGET, Late, Typed
from ..runtime.program import Program
from ..runtime.threads import threads
from .formats import INT8, WeightFormat
from .kernels import direct, groups, panels, rowwise
from .kernels.blocks import MAX_DIRECT_TOKENS, blocks_kernel, one_token_kernel
from .kernels.packing import (
    BFLOATS,
    BLOCK,
    BYTES,
    FLOATS,
    WORDS,
    Packing,
    PackJob,
    choose_packing,
    pack_kernel,
)
from .kernels.products import MAX_TOKENS, Batch, MatmulJob, Slots
from .kernels.spans import SPAN
from .kernels.transposed import TILE_CHANNELS, transposed_kernel
from .stored import Stored, describe

TASKS_PER_THREAD = 4  # or more, so that a thread that falls behind costs the others little
MIN_TASK_ROWS = 8


class Form(NamedTuple):
    """How activations are packed to meet a format."""

    packing: Packing
    in_groups: bool

    def row_bytes(self, channels: int) -> int:
        if self.in_groups:
            return -(-channels // SPAN) * groups.packed_span_bytes(self.packing)
        return self.packing.row_bytes(channels)


class Rounding(NamedTuple):
    """What may be done to activations. Without `int8` they keep at least 16 bits."""

    float_bytes: int  # of the dtype that they come in
    int8: bool

    def form(self, format: WeightFormat) -> Form:
        if format is INT8:
            return Form(choose_packing(self.float_bytes, self.int8), in_groups=False)
        if format.codes:
            return Form(BYTES if self.int8 else WORDS, in_groups=True)
        is_halved = self.int8 and format.dtype.itemsize == 1 and TARGET.has_bfloat16
        return Form(BFLOATS if is_halved else FLOATS, in_groups=True)


class Packed(NamedTuple):
    form: Form
    address: Late
    stride: int


def add_packing(
    program: Program, form: Form, source: Typed, rows: int, channels: int, waits: bool = True
) -> Packed:
    stride = form.row_bytes(channels)
    blocks = -(-channels // (groups.TASK_CHANNELS if form.in_groups else BLOCK))
    packed = program.room(rows * stride)
    job = PackJob(
        source=source, channels=channels, packed=packed, packed_stride=stride, blocks=blocks
    )
    kernel = (groups.group_kernel if form.in_groups else pack_kernel)(form.packing)
    program.add(kernel, job, rows * blocks, waits)
    return Packed(form, packed, stride)


def one_matrix(program: Program, tokens: int) -> Slots:
    """The slots of a dense layer: each token once."""
    count = -(-tokens // MAX_TOKENS)
    starts = np.arange(count + 1) * tokens // count
    batches = Batch(matrix=0, first_slot=starts[:-1], tokens=np.diff(starts))  # type: ignore[arg-type]
    return Slots(batches=program.table(batches), batch_count=count, tokens=0)


def add_product(
    program: Program,
    weights: Stored,
    slots: Slots,
    inputs: Packed,
    out: Typed,
    most_tokens: int,
    waits: bool = True,
) -> None:
    """out[slot] = the slot's matrix @ its input. No batch is expected to pass `most_tokens`."""
    (packing, in_groups), rows = inputs.form, weights.shape[-2]
    if not in_groups:
        kernel, size, least = rowwise.rowwise_kernel(packing), rowwise.MAX_TASK_ROWS, MIN_TASK_ROWS
    elif most_tokens == 1:
        kernel, size, least = (
            one_token_kernel(weights.format, packing),
            direct.MAX_ROWS,
            MIN_TASK_ROWS,
        )
    else:
        size = direct.MAX_ROWS if most_tokens <= MAX_DIRECT_TOKENS else 128
        kernel, least = blocks_kernel(weights.format, packing), panels.ROWS
    while size > least and slots.batch_count * rows < size * TASKS_PER_THREAD * threads():
        size //= 2
    job = MatmulJob(
        weights=describe(program, weights),
        slots=slots,
        inputs=inputs.address,
        input_stride=inputs.stride,
        out=out,
        out_stride=rows,
        task_size=size,
        tasks_per_batch=-(-rows // size),
    )
    program.add(kernel, job, slots.batch_count * job.tasks_per_batch, waits)


def padded(channels: int) -> int:
    """The stride of what `add_transposed` writes."""
    return -(-channels // TILE_CHANNELS) * TILE_CHANNELS


def add_transposed(
    program: Program, weights: Stored, slots: Slots, grads: Late, out: Late, adds: bool = False
) -> None:
    """out[slot] = its row of `grads` @ the slot's matrix, both in float32."""
    rows, channels = weights.shape[-2:]
    job = MatmulJob(
        weights=describe(program, weights),
        slots=slots,
        inputs=grads,
        input_stride=4 * rows,
        out=Typed(out, FLOAT32),
        out_stride=padded(channels),
        task_size=SPAN,
        tasks_per_batch=-(-channels // SPAN),
        adds=adds,
    )
    program.add(transposed_kernel(weights.format), job, slots.batch_count * job.tasks_per_batch)
