"""What every matmul kernel is told: a stack of matrices, and which tokens meet which.

A *slot* is one token at one matrix, and has a row of the output. Slots are sorted by matrix, and
a *batch* is a run of them at one matrix. A task takes a batch, and a stretch of its outputs.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from numba.extending import register_jitable

from ...codegen import (
    INT64,
    Bytes,
    Floats,
    Integers,
    Table,
    Task,
    View,
    exists,
    floats_at,
    inline,
    pointer,
    stack,
)
from ...codegen.records import words_in

MAX_TOKENS = 132  # in one batch: weights are read once for this many, whose sums fit the stack


class Matrix(NamedTuple):
    codes: Bytes
    scales: Floats  # zeros unless the format keeps them apart
    bias: Floats  # or zeros


class Layout(NamedTuple):
    rows: int
    channels: int
    row_stride: int  # in bytes
    scales_stride: int  # in elements


class Place(NamedTuple):
    """Where a matrix lies, in bytes from the start of each view."""

    codes: int
    scales: int
    bias: int


class Reading(NamedTuple):
    """How some weights are read, in one kind of call. A `Place` for each matrix follows it."""

    layout: Layout
    matrices: int
    scales_format: int  # as `floats_at` takes it
    bias_format: int
    pack: int = 0  # the address of the kernel that packs their input
    packed_bytes: int = 0  # of a row of that
    pack_channels: int = 0  # in one of its tasks
    pack_tasks: int = 0  # for a row
    multiply: int = 0  # the matmul's address
    task_rows: int = 0  # in one of its tasks
    batch_tasks: int = 0  # for a batch
    transposed: int = 0  # the address of the backward pass's matmul


# A matrix or a stack, as a parallel function takes it: views of its codes, its scales and its bias,
# of which the last two may be empty, and a `Reading`. Where each expert has tensors of its own, the
# views are the first one's, and places lead to the rest. It has no names, since Numba takes about a
# microsecond of each call to recognise a named tuple.
Weights = tuple[View, View, View, Table]


class Matrices(NamedTuple):
    """`Weights`, as a task takes them."""

    codes: Bytes
    scales: Bytes
    bias: Bytes
    reading: Annotated[Any, Reading]


class Batch(NamedTuple):
    matrix: int
    first_slot: int
    tokens: int


BATCH_WORDS = words_in(Batch)


class Slots(NamedTuple):
    batches: Annotated[Any, Batch]
    batch_count: int
    tokens: Integers  # for each slot, the row of its input; if null, its own number


class MatmulJob(NamedTuple):
    weights: Matrices
    slots: Slots
    inputs: Bytes
    input_stride: int  # in bytes
    out: Floats
    out_stride: int
    task_size: int  # how many of a token's outputs one task makes
    tasks_per_batch: int
    adds: bool  # to what `out` holds, in the transposed kernel


class Product(NamedTuple):
    """One task: out[t, first : first + size] for each of a few tokens, at one matrix."""

    matrix: Matrix
    layout: Layout
    inputs: Bytes
    offsets: Integers  # for each token, where in `inputs` its row lies
    tokens: int
    out: Floats  # the first token's row
    out_stride: int
    first: int
    size: int
    adds: bool


@register_jitable
def most_batches(slots: int, matrices: int) -> int:
    return min(slots, matrices) + slots // MAX_TOKENS


@inline
def next_batch(tokens: int) -> int:
    """How many of a matrix's remaining `tokens` to take, so that its batches are about equal."""
    return tokens // ((tokens + MAX_TOKENS - 1) // MAX_TOKENS)


@inline
def matrix_at(weights: Matrices, number: int) -> Matrix:
    how, place = weights.reading[0], pointer(weights.reading + 1, Place)[number]
    scales = floats_at(weights.scales + place.scales, how.scales_format)
    bias = floats_at(weights.bias + place.bias, how.bias_format)
    return Matrix(weights.codes + place.codes, scales, bias)


@inline
def product_of(job: MatmulJob, task: int, offsets: Integers) -> Product:
    """`offsets` is room for MAX_TOKENS."""
    batch, weights = job.slots.batches[task // job.tasks_per_batch], job.weights
    for token in range(batch.tokens):
        slot = batch.first_slot + token
        row = job.slots.tokens[slot] if exists(job.slots.tokens) else slot
        offsets[token] = row * job.input_stride
    return Product(
        matrix=matrix_at(weights, batch.matrix),
        layout=weights.reading[0].layout,
        inputs=job.inputs,
        offsets=offsets,
        tokens=batch.tokens,
        out=job.out + batch.first_slot * job.out_stride,
        out_stride=job.out_stride,
        first=task % job.tasks_per_batch * job.task_size,
        size=job.task_size,
        adds=job.adds,
    )


def as_task(multiply: Callable[[Product], None]) -> Task:
    """The task that runs the inline function `multiply(product)`."""

    def matmul(job: MatmulJob, task: int) -> None:
        multiply(product_of(job, task, stack(INT64, MAX_TOKENS)))

    return matmul
