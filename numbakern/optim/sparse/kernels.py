"""A task sums the lookups of each row in one bucket, and updates that row while the sum is at hand.

for row in the bucket's rows:
    g = sum(values[i] for i in range(count) if indices[i] == row)
    table[row] = rule(table[row], g, ...)
"""

from typing import NamedTuple

from ...codegen import (
    ABSENT,
    BFLOAT16,
    CACHE_LINE,
    FLOAT64,
    INT8,
    Doubles,
    Format,
    Pointer,
    Task,
    convert,
    fill,
    inline,
    load,
    multiply_add,
    pointer,
    prefetch,
    specialised,
    store,
    total,
)
from ..state.blocks import BLOCK
from ..state.codecs import BLOCKS, ROWS
from ..state.roundings import WIDTH
from ..step.runs import Entry, Inline, Variant, addresses_of, runs_of
from .grouping import GroupJob, Lookups, part_of, room_of

# Rows lie anywhere, so no CPU would fetch them early by itself. These distances cover the latency
# of memory at a row's usual cost, and past a row's first lines the CPU does follow.
LOOKUPS_AHEAD, ROWS_AHEAD = 12, 4
_FETCHED_BYTES = 1024


class RowsJob(NamedTuple):
    groups: GroupJob
    numbers: Doubles  # for an update, its numbers; for a norm, where each task's sum goes


def padded(width: int) -> int:
    """How many numbers a row's sum takes up. Whole vectors are stored there."""
    return (width + 63) // 64 * 64


_padded = inline(padded)


@inline
def _fetch(start: Pointer, size: int) -> None:
    for offset in range(0, min(size, _FETCHED_BYTES), CACHE_LINE):
        prefetch(pointer(start, INT8) + offset)


def _summer(format: Format, maths: Format) -> Inline:
    size = format.size

    @inline
    def sum_row(
        lookups: Lookups, width: int, order: Pointer, first: int, stop: int, last: int, to: Pointer
    ) -> None:
        """Of the lookups `order[first:stop]`. Those up to `order[last]` will follow."""
        values = pointer(lookups.values, format)
        for i in range(first, stop):
            _fetch(values + order[min(i + LOOKUPS_AHEAD, last)] * width, width * size)
            row = values + order[i] * width
            for j in range(0, width, WIDTH):
                more = convert(load(row + j, width - j, WIDTH), maths)
                store(to + j, more if i == first else load(to + j, None, WIDTH) + more)

    return sum_row


def _row_fetcher(variant: Variant) -> Inline:
    param, master = variant.param, variant.param_rounding.extra
    param_size, slot_size = param.size, variant.slot.size * bool(variant.update.slots)
    master_size = 0 if master == ABSENT else master.size
    slots_of, scales_of = addresses_of(variant, variant.slot), addresses_of(variant, BFLOAT16, 1)
    is_per_row, has_scales = variant.codec is ROWS, variant.codec is BLOCKS

    @inline
    def fetch_row(entry: Entry, row: int) -> None:
        first, slot_width = row * entry.width, 1 if is_per_row else entry.width
        _fetch(pointer(entry.param, param) + first, entry.width * param_size)
        _fetch(pointer(entry.master, master) + first, entry.width * master_size)
        _fetch(slots_of(entry) + row * slot_width, slot_width * slot_size)
        if has_scales:
            prefetch(scales_of(entry) + row * ((entry.width + BLOCK - 1) // BLOCK))

    return fetch_row


@specialised
def rows_kernel(variant: Variant) -> Task:
    prepare, _, update_run = runs_of(variant)
    maths, param_format = variant.maths, variant.param
    sum_row, fetch_row = _summer(variant.grad, maths), _row_fetcher(variant)

    def update_rows(job: RowsJob, task: int) -> None:
        table, bucket = part_of(job.groups, task)
        entry, lookups = job.groups.line.entries[table], job.groups.lookups[table]
        room, width = room_of(lookups), entry.width
        now = prepare(entry, pointer(entry.param, param_format), job.numbers)
        first, found, done = room.firsts[bucket], room.found[bucket], 0
        rows, ends, order = room.rows + first, room.ends + first, room.by_row + first
        sums = pointer(lookups.sums, maths) + bucket * _padded(width)
        for i in range(found):
            fetch_row(entry, rows[min(i + ROWS_AHEAD, found - 1)])
            sum_row(lookups, width, order, done, ends[i], ends[found - 1] - 1, sums)
            start, done = rows[i] * width, ends[i]
            update_run(entry, sums - start, start, start + width, now)

    return update_rows


@specialised
def row_squares_kernel(format: Format, maths: Format) -> Task:
    """Sums of the squares of the summed rows."""
    sum_row = _summer(format, maths)

    def row_squares(job: RowsJob, task: int) -> None:
        table, bucket = part_of(job.groups, task)
        lookups, width = job.groups.lookups[table], job.groups.line.entries[table].width
        room, lanes = room_of(lookups), fill(0.0, FLOAT64, WIDTH)
        first, found, done = room.firsts[bucket], room.found[bucket], 0
        ends, order = room.ends + first, room.by_row + first
        sums = pointer(lookups.sums, maths) + bucket * _padded(width)
        for i in range(found):
            sum_row(lookups, width, order, done, ends[i], ends[found - 1] - 1, sums)
            done = ends[i]
            for j in range(0, width, WIDTH):
                g = convert(load(sums + j, None, WIDTH), FLOAT64)
                lanes = multiply_add(g, g, lanes)
        job.numbers[task] = total(lanes)

    return row_squares
