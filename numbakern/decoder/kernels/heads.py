"""What the attention kernels are told, and the one that puts new keys and values in the cache."""

from typing import NamedTuple

from ...codegen import (
    FLOAT16,
    FLOAT32,
    LANES,
    Bytes,
    Floats,
    Format,
    Integers,
    Singles,
    Task,
    absolute,
    fill,
    load,
    pointer,
    specialised,
    store,
    total,
    where,
)

NO_SCORE = -1e30  # where a running maximum starts. From -inf, a difference could be NaN.
_LARGEST_HALF = 65504.0


class Heads(NamedTuple):
    """What the attention kernels are compiled for, beside the cache's dtype."""

    width: int
    values_from: int = 0  # if not 0, a value is its key from this channel on
    are_chosen: bool = False  # whether a query may come with a list of the tokens that it sees

    @property
    def value_width(self) -> int:
        return self.width - self.values_from


class Chosen(NamedTuple):
    tokens: Integers  # [queries, stride]: how many, and then their numbers. Null for all.
    stride: int


class Shelf(NamedTuple):
    """A sequence's keys and values in one layer, [key heads, room, width], by tokens' numbers."""

    keys: int
    values: int
    head_stride: int  # in elements
    shelve: int  # the addresses of the kernels for their dtype and width
    decode: int
    prompt: int


class AttendJob(NamedTuple):
    queries: Singles  # [tokens, key heads, group, width]
    shelf: Shelf
    past: int  # how many tokens come before these
    tokens: int
    key_heads: int
    group: int  # query heads for each key head
    scale: float  # of the scores
    window: int
    mask: Bytes  # [past + tokens]: 0 for a token that nothing sees. It may be null.
    chosen: Chosen
    sinks: Floats  # [heads], or null
    out: Singles  # as the queries, but as wide as the values
    splits: int  # of each query's keys, among tasks
    partials: Singles  # for each task and head of its group: a value's sums, a maximum and a total


class ShelveJob(NamedTuple):
    source: Singles  # [heads, width]
    target: int  # a shelf's keys or values
    head_stride: int
    heads: int
    width: int


@specialised
def shelve_kernel(format: Format) -> Task:
    """The task is the token's number. It returns 1 if `format` cannot hold a value."""
    has_limit = format == FLOAT16

    def shelve(job: ShelveJob, token: int) -> int:
        excess = fill(0.0, FLOAT32)
        for head in range(job.heads):
            target = pointer(job.target, format) + (head * job.head_stride + token * job.width)
            for i in range(0, job.width, LANES):
                values = load(job.source + (head * job.width + i), job.width - i)
                store(target + i, values, job.width - i)
                excess = where(absolute(values) > _LARGEST_HALF, 1.0, excess)
        return int(has_limit and total(excess) > 0)

    return shelve
