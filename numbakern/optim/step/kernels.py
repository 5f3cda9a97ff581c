"""The multi-tensor kernels. The tensors of a batch lie end to end on one line of elements, and a
task is a stretch of that line: part of a large tensor, or many small ones.
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from ...codegen import (
    ABSENT,
    FLOAT32,
    FLOAT64,
    LANES,
    Doubles,
    Format,
    Pointer,
    Singles,
    Task,
    Vector,
    convert,
    exists,
    fill,
    inline,
    kernel,
    load,
    multiply_add,
    pointer,
    prefetch,
    specialised,
    total,
)
from ..rule import MAX_MOMENTS, Progress, Rule, decayed, flushed
from ..state.keepers import WIDTH, Keeper, noise_at, noise_key

AHEAD = 512  # elements to prefetch by: far enough to cover the latency of memory


class Row(NamedTuple):
    """One parameter: the addresses of tensors that all hold its elements in the same order."""

    param: int
    grad: int
    master: int
    first_moment: int
    second_moment: int
    third_moment: int
    step: Singles  # or null
    size: int
    is_new: bool  # whether the moments have yet to see a gradient
    noise_key: int
    noise_start: int  # the number of the first element, in the whole of a sharded parameter
    start: int = 0  # on the batch's line


class Line(NamedTuple):
    rows: Annotated[Any, Row]
    tensors: int
    task_elements: int


@inline
def _row_at(line: Line, position: int) -> int:
    """The last row that starts at or before `position`."""
    low, high = 0, line.tensors
    while high - low > 1:
        middle = (low + high) // 2
        if line.rows[middle].start <= position:
            low = middle
        else:
            high = middle
    return low


@inline
def _rows_of(line: Line, task: int) -> range:
    """The numbers of the rows that a task has a part of."""
    begin = task * line.task_elements
    return range(_row_at(line, begin), _row_at(line, begin + line.task_elements - 1) + 1)


@inline
def _part_of(row: Row, line: Line, task: int) -> tuple[int, int]:
    """Where in a row a task starts and stops."""
    begin = task * line.task_elements - row.start
    return max(begin, 0), min(begin + line.task_elements, row.size)


@dataclass(frozen=True)
class Variant:
    """The formats of a batch, and which of its buffers exist."""

    rule: Rule
    param: Format
    grad: Format
    moment: Format
    moments: int
    param_keeper: Keeper
    moment_keeper: Keeper


class UpdateJob(NamedTuple):
    # The gradient's scale, which clips it and turns it round to maximise; then the rule's record.
    numbers: Doubles
    line: Line


@specialised
def update_kernel(variant: Variant) -> Task:
    record, prepare, rule = variant.rule.hyperparameters, variant.rule.prepare, variant.rule.update
    param_format, grad_format, moments = variant.param, variant.grad, variant.moments
    master_format = variant.param_keeper.extra
    first, second, third = (variant.moment if i < moments else ABSENT for i in range(MAX_MOMENTS))
    maths = FLOAT64 if param_format == FLOAT64 else FLOAT32
    read_param, write_param = variant.param_keeper.read, variant.param_keeper.write
    keep_moment = variant.moment_keeper.write

    @inline
    def read(values: Pointer, count: int) -> Vector:
        prefetch(values + AHEAD, WIDTH)
        return convert(load(values, count, WIDTH), maths)

    @inline
    def write(values: Pointer, moment: Vector, count: int, noise: Vector, h: Any) -> None:
        keep_moment(values, values, flushed(moment, h), count, noise)

    @inline
    def update_vector(
        row: Row, i: int, n: int, grad_scale: float, h: Any, constants: Any, key: Vector
    ) -> None:
        param, master = pointer(row.param, param_format) + i, pointer(row.master, master_format) + i
        at_m = pointer(row.first_moment, first) + i
        at_v = pointer(row.second_moment, second) + i
        at_w = pointer(row.third_moment, third) + i
        prefetch(param + AHEAD, WIDTH)
        prefetch(master + AHEAD, WIDTH)

        p = read_param(param, master, n)
        g = decayed(read(pointer(row.grad, grad_format) + i, n) * grad_scale, p, h)
        p, m, v, w = rule(p, g, read(at_m, n), read(at_v, n), read(at_w, n), h, constants)

        # Any two of these three noises are independent. The last two moments share one, which
        # keeps AMSGrad's maximum at or above the moment that it follows.
        noise = noise_at(key, row.noise_start + i)
        high, low = noise >> 16, noise & 0xFFFF
        write(at_m, m, n, low, h)
        write(at_v, v, n, high ^ low, h)
        write(at_w, w, n, high ^ low, h)
        write_param(param, master, p, n, high)  # last, as it waits longest for a root

    def update(job: UpdateJob, task: int) -> None:
        grad_scale, h = job.numbers[0], pointer(job.numbers + 1, record)[0]
        for number in _rows_of(job.line, task):
            row = job.line.rows[number]
            step = row.step[0] + 1.0 if exists(row.step) else 1.0
            constants = prepare(h, Progress(step, row.is_new, moments))
            key = noise_key(row.noise_key, int(step))
            i, stop = _part_of(row, job.line, task)
            while i + WIDTH <= stop:
                update_vector(row, i, WIDTH, grad_scale, h, constants, key)
                i += WIDTH
            if i < stop:
                update_vector(row, i, stop - i, grad_scale, h, constants, key)

    return update


@kernel
def count_step(line: Line, _: int) -> None:
    for number in range(line.tensors):
        step = line.rows[number].step
        if exists(step):
            step[0] += 1


class SquaresJob(NamedTuple):
    line: Line
    sums: Doubles  # one for each task


@specialised
def squares_kernel(format: Format) -> Task:
    """Sums of squared gradients, in float64, where no finite float32 can overflow."""

    def squares(job: SquaresJob, task: int) -> None:
        lanes = fill(0.0, FLOAT64)
        for number in _rows_of(job.line, task):
            row = job.line.rows[number]
            first, stop = _part_of(row, job.line, task)
            count = stop - first
            # One stream cannot fill the memory bus, so read four parts of the stretch at once.
            part = (count + 4 * LANES - 1) // (4 * LANES) * LANES
            for i in range(0, part, LANES):
                four = fill(0.0, FLOAT64)
                for offset in (i, i + part, i + 2 * part, i + 3 * part):
                    grad = pointer(row.grad, format) + (first + offset)
                    prefetch(grad + AHEAD)
                    g = convert(load(grad, count - offset), FLOAT64)
                    four = multiply_add(g, g, four)
                lanes += four
        job.sums[task] = total(lanes)

    return squares
