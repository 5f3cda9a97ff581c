"""From checked weights to what a parallel function takes: views, kernels and sizes of tasks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from ..codegen import ABSENT, TARGET, Kernel, Table, table
from ..codegen.formats import DYNAMIC_FORMATS
from ..runtime.tensors import FLOAT_DTYPES, FORMATS
from ..runtime.threads import threads
from ..runtime.views import NO_BYTES, bytes_in
from .formats import INT8, WeightFormat
from .formats.record import Apart
from .kernels import direct, groups, panels, rowwise
from .kernels.blocks import MAX_DIRECT_TOKENS, blocks_kernel, one_token_kernel
from .kernels.packing import (
    BFLOATS,
    BLOCK,
    BYTES,
    FLOATS,
    OCTETS,
    WORDS,
    Packing,
    choose_packing,
    pack_kernel,
)
from .kernels.products import MAX_TOKENS, Batch, Layout, Reading, Weights
from .kernels.spans import SPAN
from .kernels.transposed import transposed_kernel
from .stored import Stored

TASKS_PER_THREAD = 4  # or more, so that a thread that falls behind costs the others little
MIN_TASK_ROWS = 8
NO_WEIGHTS = NO_BYTES, NO_BYTES, NO_BYTES, table(Reading(Layout(0, 0, 0, 0), 0, 0, 0))


class Form(NamedTuple):
    """How activations are packed to meet a format."""

    packing: Packing
    in_groups: bool

    def row_bytes(self, channels: int) -> int:
        if self.in_groups:
            return -(-channels // SPAN) * groups.packed_span_bytes(self.packing)
        return self.packing.row_bytes(channels)

    @property
    def kernel(self) -> Kernel:
        return (groups.group_kernel if self.in_groups else pack_kernel)(self.packing)

    @property
    def task_channels(self) -> int:
        return groups.TASK_CHANNELS if self.in_groups else BLOCK


class Rounding(NamedTuple):
    """What may be done to activations. Without `int8` they keep at least 16 bits."""

    float_bytes: int  # of the dtype that they come in
    int8: bool

    def form(self, format: WeightFormat) -> Form:
        if format is INT8:
            return Form(choose_packing(self.float_bytes, self.int8), in_groups=False)
        if format.codes:
            narrow = OCTETS if format.grid else BYTES
            return Form(narrow if self.int8 else WORDS, in_groups=True)
        is_halved = self.int8 and format.dtype.itemsize == 1 and TARGET.has_bfloat16
        return Form(BFLOATS if is_halved else FLOATS, in_groups=True)


def _places(parts: Sequence[Any], shape: tuple[int, ...]) -> np.ndarray:
    """Of each matrix's part."""
    if (first := parts[0]) is None:
        return np.zeros(shape[0] if len(shape) > 2 else 1, np.int64)
    if len(parts) > 1 or len(shape) == 2:
        return np.array([part.data_ptr() - first.data_ptr() for part in parts])
    return np.arange(shape[0]) * (first.stride(0) * first.itemsize)


def _format(tensor: Any) -> int:
    is_float = tensor is not None and tensor.dtype in FLOAT_DTYPES
    return DYNAMIC_FORMATS.index(FORMATS[tensor.dtype] if is_float else ABSENT)


def viewed(weights: Stored, **how: int) -> Weights:
    """`how` are the fields of their `Reading` that depend on the call."""
    format, (codes, *_), (scales, *_), bias = weights
    has_columns = scales is not None and isinstance(format.scale, Apart) and format.scale.channels
    layout = Layout(
        rows=weights.shape[-2],
        channels=weights.shape[-1],
        row_stride=codes.stride(-2) * codes.itemsize,
        scales_stride=scales.stride(-2) if has_columns else 1,  # type: ignore[union-attr]
    )
    parts = weights.codes, weights.scales, [bias]
    places = np.stack([_places(part, weights.shape) for part in parts], 1)
    reading = Reading(layout, len(places), _format(scales), _format(bias), **how)
    plan = np.concatenate([table(reading), places.ravel()])
    return bytes_in(codes), bytes_in(scales), bytes_in(bias), plan


def _matmul(format: WeightFormat, form: Form, tokens: int) -> tuple[Kernel, int, int]:
    """For batches of up to `tokens`: the kernel, and the most and fewest rows of a task."""
    if not form.in_groups:
        return rowwise.rowwise_kernel(form.packing), rowwise.MAX_TASK_ROWS, MIN_TASK_ROWS
    if tokens == 1:
        return one_token_kernel(format, form.packing), direct.MAX_ROWS, MIN_TASK_ROWS
    most = direct.MAX_ROWS if tokens <= MAX_DIRECT_TOKENS else 128
    return blocks_kernel(format, form.packing), most, panels.ROWS


@register_jitable
def task_rows(most: int, least: int, all_rows: int, threads: int) -> int:
    """`all_rows` counts a matrix's rows once for each batch."""
    while most > least and all_rows < most * TASKS_PER_THREAD * threads:
        most //= 2
    return most


def for_products(
    matrices: Sequence[Stored],
    rounding: Rounding,
    tokens: int,
    batches: int,
    backward: bool = False,
) -> list[Weights]:
    """Weights of one shape for `pack` and `multiply`, cut into the same tasks.

    `backward` readies them for `multiply_transposed` too.
    """
    (rows, channels), forms = matrices[0].shape[-2:], [rounding.form(w.format) for w in matrices]
    matmuls = [_matmul(w.format, form, tokens) for w, form in zip(matrices, forms, strict=True)]
    size = min(task_rows(most, least, batches * rows, threads()) for _, most, least in matmuls)
    return [
        viewed(
            weights,
            pack=form.kernel.address,
            packed_bytes=form.row_bytes(channels),
            pack_channels=form.task_channels,
            pack_tasks=-(-channels // form.task_channels),
            multiply=kernel.address,
            task_rows=size,
            batch_tasks=-(-rows // size),
            transposed=transposed_kernel(weights.format).address if backward else 0,
        )
        for weights, form, (kernel, _, _) in zip(matrices, forms, matmuls, strict=True)
    ]


def for_transposed(weights: Stored) -> Weights:
    return viewed(weights, transposed=transposed_kernel(weights.format).address)


def dense_batches(tokens: int) -> int:
    return -(-tokens // MAX_TOKENS)


def one_matrix(tokens: int) -> Table:
    """The batches of a dense layer, whose slots are its tokens."""
    count = dense_batches(tokens)
    starts = [number * tokens // count for number in range(count + 1)]
    return table(*(Batch(0, first, stop - first) for first, stop in pairwise(starts)))
