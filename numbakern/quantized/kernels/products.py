"""What every matmul kernel is told: a stack of matrices, and which tokens meet which.

A *slot* is one token at one matrix, and has a row of the output. Slots are sorted by matrix, and
a *batch* is a run of them at one matrix. A task takes a batch, and a stretch of its outputs.
"""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

from numba.extending import register_jitable

from ...codegen import INT64, Bytes, Floats, Integers, Task, exists, inline, stack

MAX_TOKENS = 132  # in one batch: weights are read once for this many, whose sums fit the stack


class Matrix(NamedTuple):
    codes: Bytes
    scales: Floats  # null unless the format keeps them apart
    bias: Floats  # or null


class Layout(NamedTuple):
    rows: int
    channels: int
    row_stride: int  # in bytes
    scales_stride: int  # in elements


class Matrices(NamedTuple):
    """They may lie anywhere, so there is a table of their addresses."""

    each: Annotated[Any, Matrix]
    layout: Layout


class Batch(NamedTuple):
    matrix: int
    first_slot: int
    tokens: int  # 0 for one that is not needed in this call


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
    adds: bool = False  # to what `out` holds, in the transposed kernel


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
def product_of(job: MatmulJob, task: int, offsets: Integers) -> Product:
    """`offsets` is room for MAX_TOKENS."""
    batch, weights = job.slots.batches[task // job.tasks_per_batch], job.weights
    for token in range(batch.tokens):
        slot = batch.first_slot + token
        row = job.slots.tokens[slot] if exists(job.slots.tokens) else slot
        offsets[token] = row * job.input_stride
    return Product(
        matrix=weights.each[batch.matrix],
        layout=weights.layout,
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
        product = product_of(job, task, stack(INT64, MAX_TOKENS))
        if product.tokens:
            multiply(product)

    return matmul
