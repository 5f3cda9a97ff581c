"""Bringing together the lookups of each row, in parallel and with no sort of the whole.

A lookup is one index of a sparse gradient, with its row of values. A table's lookups are cut into
`parts` chunks, and its rows are hashed into as many buckets.

    split   a task for each chunk:   check the indices, and order the chunk by bucket
    group   a task for each bucket:  take its share of every chunk, and order that by row

Both keep lookups of one row in their given order. So a row's sum does not depend on how the work
was shared out, and a bucket's rows belong to one task alone.
"""

from typing import Annotated, Any, NamedTuple

from ...codegen import INT64, Integers, Pointer, inline, kernel, stack
from ..step.kernels import Line, entry_at

MAX_PARTS = 256
_GOLDEN = -0x61C8864680B583EB  # 2**64 over the golden ratio, as a signed number


class Lookups(NamedTuple):
    """One table's gradient, and the room to group it in."""

    indices: Integers  # [length]
    values: int  # [length, width]
    length: int
    rows: int  # of the table
    parts: int
    room: Integers  # of `words_for(length, parts)`
    sums: int  # a row for each part, on cache lines of its own


class Room(NamedTuple):
    """A bucket has the same stretch of the last four, which starts at `firsts[bucket]`."""

    shares: Pointer  # [parts, parts + 1]: where in a chunk each bucket's share starts
    firsts: Pointer  # [parts]
    found: Pointer  # [parts]: how many different rows a bucket has
    by_bucket: Pointer  # [length]: the lookups' numbers, chunk after chunk
    by_row: Pointer  # [length]: the same, row after row
    rows: Pointer  # [length]: the different rows
    ends: Pointer  # [length]: where in the bucket's `by_row` each of them ends
    hashed: Pointer  # [length, 3]: a hash table, and then the place in `rows` of each lookup


class GroupJob(NamedTuple):
    line: Line  # on which a table takes up one place for each of its parts
    lookups: Annotated[Any, Lookups]


def words_for(count: Any, parts: Any) -> Any:
    return parts * (parts + 3) + 7 * count


@inline
def room_of(lookups: Lookups) -> Room:
    parts, count = lookups.parts, lookups.length
    firsts = lookups.room + parts * (parts + 1)
    lists = firsts + 2 * parts
    return Room(
        shares=lookups.room,
        firsts=firsts,
        found=firsts + parts,
        by_bucket=lists,
        by_row=lists + count,
        rows=lists + 2 * count,
        ends=lists + 3 * count,
        hashed=lists + 4 * count,
    )


@inline
def part_of(job: GroupJob, task: int) -> tuple[int, int]:
    """The number of a task's table, and of its chunk or bucket there."""
    table = entry_at(job.line, task)
    return table, task - job.line.entries[table].start


@inline
def _bucket(row: int, parts: int) -> int:
    return (row * _GOLDEN >> 56 & 0xFF) * parts >> 8


@inline
def _chunk_start(lookups: Lookups, chunk: int) -> int:
    return chunk * lookups.length // lookups.parts


@kernel
def split(job: GroupJob, task: int) -> int:
    """Returns 1 more than the table's number if an index is out of range."""
    table, chunk = part_of(job, task)
    lookups = job.lookups[table]
    room, parts, places = room_of(lookups), lookups.parts, stack(INT64, MAX_PARTS)
    first, stop = _chunk_start(lookups, chunk), _chunk_start(lookups, chunk + 1)
    for bucket in range(parts):
        places[bucket] = 0
    for i in range(first, stop):
        row = lookups.indices[i]
        if not 0 <= row < lookups.rows:
            return table + 1
        places[_bucket(row, parts)] += 1
    shares = room.shares + chunk * (parts + 1)
    shares[0] = 0
    for bucket in range(parts):
        shares[bucket + 1] = shares[bucket] + places[bucket]
        places[bucket] = first + shares[bucket]
    for i in range(first, stop):
        bucket = _bucket(lookups.indices[i], parts)
        room.by_bucket[places[bucket]] = i
        places[bucket] += 1
    return 0


@inline
def _share(lookups: Lookups, chunk: int, bucket: int) -> range:
    """The places in `by_bucket` of a chunk's lookups in a bucket."""
    at = room_of(lookups).shares + (chunk * (lookups.parts + 1) + bucket)
    first = _chunk_start(lookups, chunk)
    return range(first + at[0], first + at[1])


@kernel
def group(job: GroupJob, task: int) -> None:
    table, bucket = part_of(job, task)
    lookups = job.lookups[table]
    room, parts = room_of(lookups), lookups.parts
    first = count = 0
    for chunk in range(parts):
        at = room.shares + (chunk * (parts + 1) + bucket)
        first, count = first + at[0], count + at[1] - at[0]
    rows, ends = room.rows + first, room.ends + first
    cells, size = room.hashed + 3 * first, 2 * count
    for cell in range(size):
        cells[cell] = count  # empty

    found, place_of = 0, cells + size
    for chunk in range(parts):
        for i in _share(lookups, chunk, bucket):
            row = lookups.indices[room.by_bucket[i]]
            cell = (row * _GOLDEN >> 28 & 0xFFFFFFF) * size >> 28  # bits that chose no bucket
            # An empty cell leads to the next free place, which holds this row already. So there is
            # no branch on whether a row is new, which no CPU could predict.
            rows[found], ends[found] = row, 0
            while rows[min(cells[cell], found)] != row:
                cell = cell + 1 if cell + 1 < size else 0
            place = min(cells[cell], found)
            cells[cell] = place_of[0] = place
            ends[place] += 1
            found += place == found
            place_of = place_of + 1

    so_far, place_of = 0, cells + size
    for place in range(found):  # each row's start, which the next loop moves on to its end
        so_far, ends[place] = so_far + ends[place], so_far
    for chunk in range(parts):
        for i in _share(lookups, chunk, bucket):
            room.by_row[first + ends[place_of[0]]] = room.by_bucket[i]
            ends[place_of[0]] += 1
            place_of = place_of + 1
    room.firsts[bucket], room.found[bucket] = first, found
