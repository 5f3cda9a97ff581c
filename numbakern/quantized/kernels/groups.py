"""Activations packed for the block formats: a scale for each *group* of 32 neighbouring channels.

Most formats keep a group's two halves in the low and high bits of the same bytes. So a packed span
has all the first halves, and then all the second ones, and no weight is moved to meet its channel:

    [8 scales][8 sums][8 sums of first halves][8 of second halves][8 x 16 first][8 x 16 second]

A grid's points can be loaded in any order. For them, a half has eight channels of every group and
then the other eight, so that fewer lanes hold one group's sums.

The sums, which are scaled already, multiply a format's zero and minimum.
"""

from ...codegen import (
    BFLOAT16,
    FLOAT32,
    INT32,
    LANES,
    Task,
    absolute,
    convert,
    fill,
    group_maxima,
    group_sums,
    load,
    maximum,
    nearest_integer,
    pointer,
    rearranged,
    reinterpret,
    specialised,
    store,
)
from .packing import BYTES, FLOATS, Packing, PackJob
from .spans import SPAN

GROUP, GROUPS, HALF = 32, SPAN // 32, SPAN // 2
SCALES, SUMS, FIRST_SUMS, SECOND_SUMS = range(0, 4 * GROUPS, GROUPS)  # in floats
HEADER = 4 * 4 * GROUPS  # bytes
TASK_CHANNELS = 8 * SPAN
_SMALLEST_PEAK = 2.0**-110  # so that the largest code over it is finite

_over_groups = rearranged(channel // GROUP for channel in range(SPAN))
_even, _odd = (rearranged(range(first, 2 * GROUPS, 2)) for first in (0, 1))


def groups_alternate(packing: Packing) -> bool:
    """On AVX2 they lie as 0, 4, 1, 5, ..., so that `segment_sums` gives their sums in order."""
    return packing is BYTES and LANES == GROUPS


def packed_order(packing: Packing) -> list[int]:
    """A span's channels as they lie: the first halves, and then the second ones."""
    runs = range(0, GROUP, packing.run)
    groups = (0, 4, 1, 5, 2, 6, 3, 7) if groups_alternate(packing) else range(GROUPS)
    return [GROUP * group + run + i for run in runs for group in groups for i in range(packing.run)]


def packed_span_bytes(packing: Packing) -> int:
    return HEADER + SPAN * packing.format.size


@specialised
def group_kernel(packing: Packing) -> Task:
    """A "block" of its `PackJob` is TASK_CHANNELS."""
    format, largest_code, size = packing.format, packing.largest_code, packed_span_bytes(packing)
    is_float, floats = not largest_code, FLOAT32 if packing is FLOATS else BFLOAT16
    by_halves = rearranged(packed_order(packing))

    def pack_groups(job: PackJob, task: int) -> None:
        row, part = divmod(task, job.blocks)
        for k in range(part * TASK_CHANNELS, min((part + 1) * TASK_CHANNELS, job.channels), SPAN):
            x = load(job.source + (row * job.channels + k), job.channels - k, SPAN)
            packed = job.packed + (row * job.packed_stride + k // SPAN * size)
            header = pointer(packed, FLOAT32)
            if is_float:
                store(header + SCALES, fill(1.0, FLOAT32, GROUPS))
                store(pointer(packed + HEADER, floats), by_halves(x))
                continue
            # As integers, inf and NaN are the largest. They so reach every output of their row.
            peaks = reinterpret(group_maxima(reinterpret(absolute(x), INT32), GROUP), FLOAT32)
            peaks = maximum(peaks, _SMALLEST_PEAK)
            codes = nearest_integer(x * _over_groups(largest_code / peaks))
            scales, sums = peaks / largest_code, convert(group_sums(codes, 16), FLOAT32)
            store(header + SCALES, scales)
            store(header + SUMS, (_even(sums) + _odd(sums)) * scales)
            store(header + FIRST_SUMS, _even(sums) * scales)
            store(header + SECOND_SUMS, _odd(sums) * scales)
            store(pointer(packed + HEADER, format), by_halves(codes))

    return pack_groups
