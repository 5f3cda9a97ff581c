"""The multi-tensor kernels. The tensors of a batch lie end to end on one line of elements, and a
task is a stretch of that line: part of a large tensor, or many small ones.
"""

from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from ..codegen import (
    ABSENT,
    FLOAT32,
    FLOAT64,
    LANES,
    Doubles,
    Format,
    Singles,
    absolute,
    convert,
    exists,
    fill,
    inline,
    kernel,
    launch,
    load,
    multiply_add,
    pointer,
    prefetch,
    specialised,
    total,
    where,
)
from .rounding import WIDTH, Keeper, noise_at, noise_key
from .rule import MAX_MOMENTS, Rule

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
    start: int  # on the batch's line
    size: int
    is_new: int  # whether the moments have yet to see a gradient
    noise_key: int
    noise_start: int  # the number of the first element, in the whole of a sharded parameter


class Line(NamedTuple):
    rows: Annotated[Any, Row]
    tensors: int
    task_elements: int


@inline
def _first_row(line: Any, position: int) -> int:
    """The last row that starts at or before `position`."""
    low, high = 0, line.tensors
    while high - low > 1:
        middle = (low + high) // 2
        if line.rows[middle].start <= position:
            low = middle
        else:
            high = middle
    return low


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
    line: Line
    hyperparameters: int  # the address of the rule's record
    grad_scale: float  # clips, and turns the gradient round to maximise


@specialised
def update_kernel(variant: Variant) -> Any:
    record, prepare, rule = variant.rule.hyperparameters, variant.rule.prepare, variant.rule.update
    param_format, grad_format, master_format = (
        variant.param,
        variant.grad,
        variant.param_keeper.extra,
    )
    first, second, third = (
        variant.moment if i < variant.moments else ABSENT for i in range(MAX_MOMENTS)
    )
    maths = FLOAT64 if param_format == FLOAT64 else FLOAT32
    read_param, write_param = variant.param_keeper.read, variant.param_keeper.write
    keep_moment = variant.moment_keeper.write

    @inline
    def read(values: Any, count: int) -> Any:
        prefetch(values + AHEAD, WIDTH)
        return convert(load(values, count, WIDTH), maths)

    @inline
    def write(values: Any, moment: Any, count: int, noise: Any, negligible: float) -> None:
        keep_moment(values, values, where(absolute(moment) < negligible, 0.0, moment), count, noise)

    @inline
    def update_vector(
        row: Any, i: int, n: int, grad_scale: float, h: Any, constants: Any, key: Any
    ) -> None:
        param, master = pointer(row.param, param_format) + i, pointer(row.master, master_format) + i
        at_m = pointer(row.first_moment, first) + i
        at_v = pointer(row.second_moment, second) + i
        at_w = pointer(row.third_moment, third) + i
        prefetch(param + AHEAD, WIDTH)
        prefetch(master + AHEAD, WIDTH)

        p = read_param(param, master, n)
        g = read(pointer(row.grad, grad_format) + i, n) * grad_scale
        if h.weight_decay != 0:
            g = multiply_add(p, h.weight_decay, g)
        p, m, v, w = rule(p, g, read(at_m, n), read(at_v, n), read(at_w, n), h, constants)

        # Any two of these three noises are independent. The last two moments share one, which
        # keeps AMSGrad's maximum at or above the moment that it follows.
        noise = noise_at(key, row.noise_start + i)
        high, low = noise >> 16, noise & 0xFFFF
        write_param(param, master, p, n, high)
        write(at_m, m, n, low, h.negligible)
        write(at_v, v, n, high ^ low, h.negligible)
        write(at_w, w, n, high ^ low, h.negligible)

    def update(job: UpdateJob, task: int) -> None:
        h = pointer(job.hyperparameters, record)[0]
        begin, end = task * job.line.task_elements, (task + 1) * job.line.task_elements
        for number in range(_first_row(job.line, begin), job.line.tensors):
            row = job.line.rows[number]
            if row.start >= end:
                break
            step = row.step[0] + 1.0 if exists(row.step) else 1.0
            constants, key = prepare(h, step, row.is_new), noise_key(row.noise_key, int(step))
            i, stop = max(begin - row.start, 0), min(end - row.start, row.size)
            while i + WIDTH <= stop:
                update_vector(row, i, WIDTH, job.grad_scale, h, constants, key)
                i += WIDTH
            if i < stop:
                update_vector(row, i, stop - i, job.grad_scale, h, constants, key)

    return update


class StepJob(NamedTuple):
    update: UpdateJob
    address: int
    tasks: int
    pool: int


@kernel
def step_kernel(job: StepJob, _: int) -> None:
    """Update and count the step in one call, which Ctrl-C cannot come between."""
    launch(job.address, job.update, job.tasks, job.pool)
    for number in range(job.update.line.tensors):
        step = job.update.line.rows[number].step
        if exists(step):
            step[0] += 1


class SquaresJob(NamedTuple):
    line: Line
    sums: Doubles  # one for each task


@specialised
def squares_kernel(format: Format) -> Any:
    """Sums of squared gradients, in float64, where no finite float32 can overflow."""

    def squares(job: SquaresJob, task: int) -> None:
        begin, end = task * job.line.task_elements, (task + 1) * job.line.task_elements
        lanes = fill(0.0, FLOAT64)
        for number in range(_first_row(job.line, begin), job.line.tensors):
            row = job.line.rows[number]
            if row.start >= end:
                break
            first = max(begin - row.start, 0)
            count = min(end - row.start, row.size) - first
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
