"""Updating a run of one tensor's elements: a loop for each codec, around any rule.

A rule's slots travel together, as a column of vectors with a row for each. A run is a task's part
of a tensor, or one row of a table with a sparse gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from ...codegen import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    Format,
    Formula,
    Integers,
    Pointer,
    Singles,
    Vector,
    column,
    convert,
    down,
    evaluator,
    exists,
    fill,
    inline,
    load,
    multiply_add,
    pointer,
    prefetch,
    rearranged,
    stack,
    store,
    total,
)
from ..state.blocks import BLOCK, in_every_lane, noise_for_codes, read_codes, scale_of, write_codes
from ..state.codecs import BLOCKS, FLOATS, ROWS, Codec
from ..state.roundings import NEAREST, PAIRS, WIDTH, Rounding, noise_at, noise_key, sequence_at
from ..tracing.trace import Update

AHEAD = 512  # elements to prefetch by: far enough to cover the latency of memory
GRAD_SCALE, AVERAGE_WEIGHT, HYPERPARAMETERS = range(3)  # places among a step's numbers
Inline = Callable[..., Any]

_first_lane = rearranged([0])


class Entry(NamedTuple):
    """One parameter: the addresses of tensors that all hold its elements in the same order."""

    param: int
    grad: int
    master: int
    average: int
    slots: Integers  # the address of each, and then those of their scales
    step: Singles  # or null
    size: int
    width: int  # of a row
    is_new: bool  # whether the slots have yet to see a gradient
    noise_key: int
    noise_start: int  # the number of the first element, in the whole of a sharded parameter
    start: int = 0  # on the batch's line


@dataclass(frozen=True)
class Variant:
    """The rule and the formats of a batch. A buffer that it lacks has the format ABSENT."""

    update: Update
    param: Format
    grad: Format
    slot: Format
    average: Format
    param_rounding: Rounding
    slot_rounding: Rounding
    codec: Codec
    is_sparse: bool = False

    @property
    def maths(self) -> Format:
        return FLOAT64 if self.param == FLOAT64 else FLOAT32

    @property
    def slots(self) -> int:
        """The rows of the column of slots, which cannot be empty."""
        return max(len(self.update.slots), 1)


class Now(NamedTuple):
    """What holds for all of one tensor at one step."""

    params: Pointer
    grad_scale: float  # which clips, and turns the gradient round to maximise
    average_weight: float
    constants: Any
    noise_key: Vector


class Runs(NamedTuple):
    prepare: Inline  # (entry, params, numbers) -> Now
    boundary: Inline  # (entry, element) -> the last place up to it where a run may start or stop
    update: Inline  # (entry, grads, first, stop, now), where grads[first] is the first gradient


class _Shared(NamedTuple):
    """What the codecs' loops have in common."""

    fetch: Inline  # (pointer) -> prefetches for a later vector
    read: Inline  # (entry, grads, i, count, now) -> weights, gradients
    write: Inline  # (entry, i, count, weights, now)


def addresses_of(variant: Variant, format: Format, part: int = 0) -> Inline:
    """A function of an entry that gives a column of pointers: to this part of each slot."""
    slots = variant.slots

    @inline
    def addresses(entry: Entry) -> Pointer:
        return pointer(down(pointer(0, INT8), entry.slots + part * slots, slots, slots), format)

    return addresses


def _shared(variant: Variant) -> _Shared:
    master_format = variant.param_rounding.extra
    read_param, write_param = variant.param_rounding.read, variant.param_rounding.write
    average_format, maths = variant.average, variant.maths
    read_grads = (PAIRS if variant.param_rounding is PAIRS else NEAREST).read
    is_streaming = not variant.is_sparse

    @inline
    def fetch(values: Pointer) -> None:
        if is_streaming:
            prefetch(values + AHEAD, WIDTH)

    @inline
    def read(entry: Entry, grads: Pointer, i: int, n: int, now: Now) -> tuple[Vector, Vector]:
        param = now.params + i
        master = pointer(entry.master, master_format) + i
        fetch(param)
        fetch(master)
        fetch(grads + i)
        g = convert(read_grads(grads + i, grads, n), maths) * now.grad_scale
        return read_param(param, master, n), g

    @inline
    def write(entry: Entry, i: int, n: int, p: Vector, now: Now) -> None:
        param = now.params + i
        master = pointer(entry.master, master_format) + i
        write_param(param, master, p, n, noise_at(now.noise_key, entry.noise_start + i) >> 16)
        at = pointer(entry.average, average_format) + i
        fetch(at)
        average = convert(load(at, n, WIDTH), maths)
        change = read_param(param, master, n) - average  # of the weight as it was kept
        store(at, multiply_add(now.average_weight, change, average), n)

    return _Shared(fetch, read, write)


def _in_floats(variant: Variant) -> tuple[Inline, Inline]:
    fetch, read, write = _shared(variant)
    rule, slots_of = evaluator(variant.update.elements), addresses_of(variant, variant.slot)
    read_slots, keep, maths = variant.slot_rounding.read, variant.slot_rounding.write, variant.maths
    rows = variant.slots

    @inline
    def noise(entry: Entry, i: int, now: Now) -> Vector:
        # Any two of these and the weight's are independent. All slots but the first share one,
        # which keeps AMSGrad's maximum at or above the moment that it follows.
        bits = noise_at(now.noise_key, entry.noise_start + i)
        return column((bits & 0xFFFF, bits >> 16 ^ bits & 0xFFFF), rows)

    @inline
    def boundary(entry: Entry, element: int) -> int:
        return element

    @inline
    def update_vector(entry: Entry, at: Pointer, grads: Pointer, i: int, n: int, now: Now) -> None:
        fetch(at)
        p, g = read(entry, grads, i, n, now)
        p, slots = rule((now.constants, p, g, convert(read_slots(at, at, n), maths)))
        keep(at, at, slots, n, noise(entry, i, now))
        write(entry, i, n, p, now)  # last, as it waits longest for a root

    @inline
    def update_run(entry: Entry, grads: Pointer, i: int, stop: int, now: Now) -> None:
        slots = slots_of(entry)
        while i + WIDTH <= stop:
            update_vector(entry, slots + i, grads, i, WIDTH, now)
            i += WIDTH
        if i < stop:
            update_vector(entry, slots + i, grads, i, stop - i, now)

    return boundary, update_run


def _unflushed(formula: Formula) -> Formula:
    """No code stands for a denormal, so a slot need not be rid of them first."""

    def unflushed(number: int) -> int:
        term = formula.terms[number]
        return term.operands[0] if term.operation == "without_denormals" else number

    weights, slots = formula.results
    return formula._replace(results=(weights, tuple(map(unflushed, slots))))


def _in_blocks(variant: Variant) -> tuple[Inline, Inline]:
    fetch, read, write = _shared(variant)
    rule, maths, slots = (
        evaluator(_unflushed(variant.update.elements)),
        variant.maths,
        variant.slots,
    )
    codes_of, scales_of = addresses_of(variant, INT8), addresses_of(variant, BFLOAT16, 1)
    room = slots * BLOCK

    @inline
    def boundary(entry: Entry, element: int) -> int:
        return element - element % entry.width % BLOCK

    @inline
    def update_block(
        entry: Entry, grads: Pointer, first: int, count: int, block: int, now: Now
    ) -> None:
        """The new scale is known only after the last element, so the slots wait on the stack."""
        waiting = down(stack(FLOAT32, room), BLOCK, slots, slots)
        codes, scales = codes_of(entry) + first, scales_of(entry) + block
        scale = load(scales, None, 1)
        for j in range(0, count, WIDTH):
            n = WIDTH if count == BLOCK else count - j
            fetch(codes + j)
            p, g = read(entry, grads, first + j, n, now)
            p, new = rule((now.constants, p, g, convert(read_codes(codes + j, scale, n), maths)))
            store(waiting + j, new)
            write(entry, first + j, n, p, now)
        scale = scale_of(waiting, count)
        store(scales, scale)
        for j in range(0, count, WIDTH):
            n = WIDTH if count == BLOCK else count - j
            new = load(waiting + j, None, WIDTH)
            noise = noise_for_codes(sequence_at(now.noise_key, entry.noise_start + first + j))
            write_codes(codes + j, scale, new, n, column(noise, slots))

    @inline
    def update_run(entry: Entry, grads: Pointer, i: int, stop: int, now: Now) -> None:
        row, place = divmod(i, entry.width)
        block = row * ((entry.width + BLOCK - 1) // BLOCK) + place // BLOCK
        while i < stop:
            count = min(entry.width - place, BLOCK)
            if count == BLOCK:  # a copy of the loops in which every vector is known to be whole
                update_block(entry, grads, i, BLOCK, block, now)
            else:
                update_block(entry, grads, i, count, block, now)
            place = 0 if place + count == entry.width else place + count
            i, block = i + count, block + 1

    return boundary, update_run


def _in_rows(variant: Variant) -> tuple[Inline, Inline]:
    assert variant.update.summand
    _, read, write = _shared(variant)
    rule, summand = evaluator(variant.update.elements), evaluator(variant.update.summand)
    slots_of, maths = addresses_of(variant, variant.slot), variant.maths

    @inline
    def boundary(entry: Entry, element: int) -> int:
        return element - element % entry.width

    @inline
    def update_run(entry: Entry, grads: Pointer, first: int, stop: int, now: Now) -> None:
        for row in range(first // entry.width, stop // entry.width):
            begin, end = row * entry.width, (row + 1) * entry.width
            sums = fill(0.0, maths, WIDTH)
            for i in range(begin, end, WIDTH):
                p, g = read(entry, grads, i, end - i, now)
                sums += summand((now.constants, p, g))[0]
            mean = fill(total(sums) / entry.width, maths, WIDTH)
            old = new = in_every_lane(load(slots_of(entry) + row, None, 1))
            for i in range(begin, end, WIDTH):
                p, g = read(entry, grads, i, end - i, now)
                p, new = rule((now.constants, p, g, old, mean))
                write(entry, i, end - i, p, now)
            store(slots_of(entry) + row, _first_lane(new))

    return boundary, update_run


_LOOPS = {FLOATS: _in_floats, BLOCKS: _in_blocks, ROWS: _in_rows}


@cache
def _preparer(update: Update) -> Inline:
    constants_of = evaluator(update.constants)

    @inline
    def prepare(entry: Entry, params: Pointer, numbers: Pointer) -> Now:
        step = entry.step[0] + 1.0 if exists(entry.step) else 1.0
        (constants,) = constants_of((numbers + HYPERPARAMETERS, (step, entry.is_new)))
        key = noise_key(entry.noise_key, int(step))
        return Now(params, numbers[GRAD_SCALE], numbers[AVERAGE_WEIGHT], constants, key)

    return prepare


def runs_of(variant: Variant) -> Runs:
    return Runs(_preparer(variant.update), *_LOOPS[variant.codec](variant))
