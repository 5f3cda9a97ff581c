"""What the attention kernels are told."""

from typing import Annotated, Any, NamedTuple

from ...codegen import Bytes, Floats, Singles, inline

NO_SCORE = -1e30  # where a running maximum starts. From -inf, a difference could be NaN.


class Shelf(NamedTuple):
    """One layer's cache: keys and values [B, key heads, room, width], by their tokens' numbers."""

    keys: int
    values: int
    head_stride: int  # in elements


class Heads(NamedTuple):
    """B sequences bring T tokens each, after `past` that are in the cache."""

    queries: Singles  # [B, T, key heads, group, width]
    shelf: Annotated[Any, Shelf]
    past: int
    tokens: int
    key_heads: int
    group: int  # query heads for each key head


class AttendJob(NamedTuple):
    heads: Heads
    window: int
    mask: Bytes  # [B, mask_stride]: 0 for a token that nothing sees. It may be null.
    mask_stride: int
    sinks: Floats  # [heads], or null
    out: Singles  # as the queries
    splits: int  # of each query's keys, among tasks
    partials: Singles  # for each task and head of its group: `width` sums, a maximum and a total


@inline
def head_start(heads: Heads, sequence: int, key_head: int) -> int:
    return (sequence * heads.key_heads + key_head) * heads.shelf[0].head_stride
