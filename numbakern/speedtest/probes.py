"""The limit: loops that move the same bytes as a kernel, and do no maths."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from numba import njit, prange
from torch import Tensor

from ..codegen import (
    CACHE_LINE,
    INT8,
    Bytes,
    Table,
    Task,
    View,
    elements,
    fill,
    hold_team,
    load,
    prefetch,
    records_in,
    run,
    specialised,
    store,
    threaded,
)

TASK_BYTES = 1 << 18
AHEAD = 1024


class Stretch(NamedTuple):
    """Equally long runs of bytes: the first is only read, the others are written back too."""

    read: Bytes
    first: Bytes
    second: Bytes
    third: Bytes
    fourth: Bytes
    size: int


_BUFFERS = len(Stretch._fields) - 1


class ProbeJob(NamedTuple):
    stretches: Annotated[Any, Stretch]
    per_task: int
    sink: Bytes  # so that the reads cannot be optimised away


@specialised
def read_kernel(streams: int) -> Task:
    def read(job: ProbeJob, task: int) -> None:
        stretch, seen = job.stretches[task], fill(0, INT8, CACHE_LINE)
        part = stretch.size // (streams * CACHE_LINE) * CACHE_LINE
        for i in range(0, part, CACHE_LINE):
            for stream in range(streams):
                prefetch(stretch.read + (stream * part + i + AHEAD))
                seen |= load(stretch.read + (stream * part + i), None, CACHE_LINE)
        store(job.sink, seen)

    return read


@specialised
def rewrite_kernel(written: int, ahead: int) -> Task:
    def rewrite(job: ProbeJob, task: int) -> None:
        for number in range(task * job.per_task, (task + 1) * job.per_task):
            stretch = job.stretches[number]
            buffers = stretch.first, stretch.second, stretch.third, stretch.fourth
            for i in range(0, stretch.size - CACHE_LINE + 1, CACHE_LINE):
                if ahead:
                    prefetch(stretch.read + (i + ahead))
                change = load(stretch.read + i, None, CACHE_LINE)
                for index, buffer in enumerate(buffers):
                    if index < written:
                        if ahead:
                            prefetch(buffer + (i + ahead))
                        store(buffer + i, load(buffer + i, None, CACHE_LINE) ^ change)

    return rewrite


@threaded
@njit(parallel=True, fastmath=True, nogil=True)
def _move(stretches: Table, kernel: int, tasks: int, per_task: int, work: int, sink: View) -> None:
    hold_team(work)
    job = ProbeJob(records_in(stretches, Stretch), per_task, elements(sink))
    for task in prange(tasks):
        run(kernel, job, task)


def _probe(kernel: Any, rows: Sequence[Sequence[Tensor]], per_task: int) -> Callable[[], None]:
    stretches = [
        [
            *(t.data_ptr() + start for t in row),
            *[0] * (_BUFFERS - len(row)),
            min(row[0].nbytes - start, TASK_BYTES),
        ]
        for row in rows
        for start in range(0, row[0].nbytes, TASK_BYTES)
    ]
    tasks = -(-len(stretches) // per_task)
    table = np.array(
        stretches + [[0] * (_BUFFERS + 1)] * (tasks * per_task - len(stretches)), np.int64
    )
    sink, work = np.empty(CACHE_LINE, np.int8), int(table[:, -1].sum()) * 2
    arguments = table.ravel(), kernel.address, tasks, per_task, work, sink
    return lambda _alive=rows: _move(*arguments)  # type: ignore[misc]


def reader(tensors: Sequence[Tensor], streams: int) -> Callable[[], None]:
    """A function that reads contiguous `tensors` once."""
    return _probe(read_kernel(streams), [[tensor] for tensor in tensors], 1)


def rewriter(rows: Sequence[Sequence[Tensor]], ahead: int) -> Callable[[], None]:
    """A function that reads each row's first tensor, and reads and scrambles its others."""
    per_task = max(min(TASK_BYTES // 4 // max(row[0].nbytes for row in rows), len(rows) // 8), 1)
    return _probe(rewrite_kernel(len(rows[0]) - 1, ahead), rows, per_task)
