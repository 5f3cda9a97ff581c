"""Launching the matmul kernels: pack the inputs, list the products, and share out the tasks."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ..codegen import Bytes, Floats, Integers, inline, kernel, launch
from ..runtime import scratch
from ..runtime.tensors import tagged
from ..runtime.threads import MIN_PARALLEL_BYTES, pool, threads
from .matmul import MAX_TASK_ROWS, matmul_kernel
from .packing import BLOCK, Packing, PackJob, pack_kernel
from .products import PRODUCT_BYTES, MatmulJob, Matrices, Product, list_products, most_products
from .transposed import PANEL_CHANNELS, TASK_CHANNELS, transposed_matmul

TASKS_PER_THREAD = 4  # or more, so that a thread that falls behind costs the others little
MIN_TASK_ROWS = 8
ELEMENTWISE_BYTES = 4  # what an element of a light pass counts for, in deciding to wake the pool


class Multiplier(NamedTuple):
    """The kernels of one packing, and the threads to run them on."""

    pack: int
    matmul: int
    pool: int
    threads: int


def multiplier(packing: Packing) -> Multiplier:
    return Multiplier(
        pack_kernel(packing).address, matmul_kernel(packing).address, pool(), threads()
    )


@inline
def pool_for(using: Any, work_bytes: int) -> Any:
    return using.pool if work_bytes >= MIN_PARALLEL_BYTES else 0


@inline
def pack(using: Any, source: Any, rows: int, channels: int, to: Any, to_stride: int) -> None:
    blocks = (channels + BLOCK - 1) // BLOCK
    job = PackJob(source, channels, to, to_stride, blocks)
    launch(using.pack, job, rows * blocks, pool_for(using, rows * channels * ELEMENTWISE_BYTES))


@inline
def multiply(
    using: Any, products: Any, count: int, rows: int, channels: int, inputs: Any, out_stride: int
) -> None:
    size = MAX_TASK_ROWS
    while size > MIN_TASK_ROWS and count * rows < size * TASKS_PER_THREAD * using.threads:
        size //= 2
    tasks = (rows + size - 1) // size
    job = MatmulJob(products, rows, channels, inputs, out_stride, size, tasks)
    work = count * rows * channels * products[0].tokens
    launch(using.matmul, job, count * tasks, pool_for(using, work))


class ProjectJob(NamedTuple):
    x: Floats  # [tokens, channels]
    out: Floats
    products: Annotated[Any, Product]
    packed: Bytes
    first: int  # the row of x and of out to start at
    tokens: int
    channels: int
    rows: int
    weights: Matrices
    experts: int
    starts: Integers  # [experts + 1]: expert e fills out[starts[e] : starts[e + 1]]
    inputs: Integers  # for each row of out, where in `packed` its token lies
    packed_stride: int
    using: Multiplier


@kernel
def project_kernel(job: ProjectJob, _: int) -> None:
    using, products, packed = job.using, job.products, job.packed
    x, out = job.x + job.first * job.channels, job.out + job.first * job.rows
    pack(using, x, job.tokens, job.channels, packed, job.packed_stride)
    count = list_products(products, job.weights, job.starts, job.experts, job.inputs, out, job.rows)
    multiply(using, products, count, job.rows, job.channels, packed, job.rows)


class Grouping(NamedTuple):
    """Rows of a result, sorted by expert."""

    starts: Tensor  # int64 [E + 1]
    inputs: Tensor  # int64: for each row, the offset in bytes of its input row


def one_group(tokens: int, row_bytes: int) -> Grouping:
    starts = torch.tensor([0, tokens], dtype=torch.int64, device="cpu")
    return Grouping(starts, torch.arange(tokens, dtype=torch.int64, device="cpu") * row_bytes)


def projector(
    first: int,
    tokens: int,
    shape: tuple[int, int],
    weights: Matrices,
    packing: Packing,
    groups: Grouping,
) -> Callable[[int, int], None]:
    """A function of tagged x [T, K] and out, for weights whose last sizes are `shape`, [N, K]:

    out[first + i] = weights[the expert of i] @ x[first + the input of i]
    """
    (rows, channels), experts = shape, groups.starts.numel() - 1
    row_bytes, tables = packing.row_bytes(channels), [table.data_ptr() for table in groups]
    table_bytes = scratch.aligned(most_products(groups.inputs.numel(), experts) * PRODUCT_BYTES)
    fixed = (
        first,
        tokens,
        channels,
        rows,
        weights,
        experts,
        *tables,
        row_bytes,
        multiplier(packing),
    )
    run = project_kernel.bind(ProjectJob._make((0, 0, 0, 0, *fixed)), open_fields=4)

    def project(x: int, out: int, _alive: Grouping = groups) -> None:
        memory = scratch.borrow(table_bytes + tokens * row_bytes)
        run(x, out, memory.address, memory.address + table_bytes)
        scratch.give_back(memory)

    return project


class ProjectBackJob(NamedTuple):
    weights: Matrices
    experts: int
    starts: Integers
    inputs: Integers
    out: Floats
    matmul: MatmulJob
    address: int
    pool: int


@kernel
def project_back_kernel(job: ProjectBackJob, _: int) -> None:
    products, stride = job.matmul.products, job.matmul.out_stride
    count = list_products(
        products, job.weights, job.starts, job.experts, job.inputs, job.out, stride
    )
    launch(job.address, job.matmul, count * job.matmul.tasks_per_product, job.pool)


def padded_zeros(slots: int, channels: int) -> Tensor:
    """float32 zeros [slots, channels], with the room after each row that `project_back` needs."""
    width = -(-channels // PANEL_CHANNELS) * PANEL_CHANNELS
    return torch.zeros(slots, width, dtype=torch.float32, device="cpu")[:, :channels]


def project_back(grad: Tensor, weights: Matrices, groups: Grouping, out: Tensor) -> None:
    """out[i] += grad[the input of i] @ weights[the expert of i], for float32 grad [T, N]."""
    (slots, channels), rows, experts = out.shape, grad.shape[1], groups.starts.numel() - 1
    table = scratch.Scratch(most_products(slots, experts) * PRODUCT_BYTES)
    tasks = -(-channels // TASK_CHANNELS)
    matmul = MatmulJob(
        table.address, rows, channels, grad.data_ptr(), out.stride(0), TASK_CHANNELS, tasks
    )
    starts, inputs = groups.starts.data_ptr(), groups.inputs.data_ptr()
    address, on = transposed_matmul.address, pool(slots * rows * channels)
    project_back_kernel(
        ProjectBackJob(weights, experts, starts, inputs, tagged(out), matmul, address, on)
    )
