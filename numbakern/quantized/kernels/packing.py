"""Activations, packed once into the form that the int8 format is multiplied by.

A vector holds `per_lane` neighbouring channels in each 32-bit lane. Over one block of channels a
lane so collects a group of 128, and every group has a scale of its own. The matmul therefore sums
a whole block in integers, and applies all its scales with one multiplication.

A packed row is a run of blocks, each: [a vector of scales][a vector of first sums][the codes].
"""

from dataclasses import dataclass
from typing import NamedTuple

from numba.extending import register_jitable

from ...codegen import (
    CACHE_LINE,
    FLOAT32,
    INT8,
    INT16,
    INT32,
    LANES,
    TARGET,
    Bytes,
    Floats,
    Format,
    Task,
    absolute,
    convert,
    dot,
    every,
    fill,
    load,
    maximum,
    nearest_integer,
    pointer,
    specialised,
    store,
    swap,
)

# 128 products of int16 and int8 stay below 2**29, so a sum cannot overflow at any width.
GROUP = 128
BLOCK = GROUP * LANES
FIRST_SUMS = 4 * LANES  # where in a block they start, in bytes
HEADER = max(8 * LANES, CACHE_LINE)
CODE_OFFSET = TARGET.code_offset
_SMALLEST_NORMAL = 2.0**-126


@register_jitable
def packed_row_bytes(channels: int, itemsize: int) -> int:
    return -(-channels // BLOCK) * HEADER + -(-channels * itemsize // CACHE_LINE) * CACHE_LINE


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class Packing:
    """The number format that activations are multiplied in."""

    format: Format
    largest_code: int
    run: int = 16  # for the block formats: the channels that stay neighbours, as groups.py shows

    @property
    def per_lane(self) -> int:
        return 4 // self.format.size

    @property
    def step(self) -> int:
        """Channels in one vector."""
        return LANES * self.per_lane

    @property
    def block_bytes(self) -> int:
        return HEADER + BLOCK * self.format.size

    def row_bytes(self, channels: int) -> int:
        return packed_row_bytes(channels, self.format.size)


FLOATS = Packing(FLOAT32, 0)
BFLOATS = Packing(INT16, 0)  # the bits of bfloat16 numbers, for FP8 weights
WORDS = Packing(INT16, 32767)
BYTES = Packing(INT8, 127)
OCTETS = Packing(INT8, 127, run=8)


class PackJob(NamedTuple):
    source: Floats  # [rows, channels]
    channels: int
    packed: Bytes
    packed_stride: int
    blocks: int  # in a row; a task is one block of one row


@specialised
def pack_kernel(packing: Packing) -> Task:
    format, largest_code, per_lane = packing.format, packing.largest_code, packing.per_lane
    step, block_bytes = packing.step, packing.block_bytes
    bound_pairs = packing is BYTES and TARGET.byte_dot_saturates
    has_offset = packing is BYTES and CODE_OFFSET != 0

    def copy(job: PackJob, task: int) -> None:
        row, block = divmod(task, job.blocks)
        source = job.source + (row * job.channels + block * BLOCK)
        packed = job.packed + (row * job.packed_stride + block * block_bytes)
        count = min(job.channels - block * BLOCK, BLOCK)
        store(pointer(packed, FLOAT32), fill(1.0, FLOAT32))
        store(pointer(packed + FIRST_SUMS, FLOAT32), fill(0.0, FLOAT32))
        for k in range(0, count, step):
            store(pointer(packed + HEADER, FLOAT32) + k, load(source + k, count - k))

    def quantise(job: PackJob, task: int) -> None:
        row, block = divmod(task, job.blocks)
        source = job.source + (row * job.channels + block * BLOCK)
        packed = job.packed + (row * job.packed_stride + block * block_bytes)
        count = min(job.channels - block * BLOCK, BLOCK)

        # NaN or inf in a group reaches its scale, and from there every output of this row alone.
        peak = fill(_SMALLEST_NORMAL, FLOAT32, step)
        for k in range(0, count, step):
            x = load(source + k, count - k, step)
            peak = maximum(peak, absolute(x))
            if bound_pairs:
                peak = maximum(peak, absolute(x + swap(x, 1)))
        peak = maximum(peak, swap(peak, 1))
        if per_lane == 4:
            peak = maximum(peak, swap(peak, 2))

        excess = fill(0, INT32)  # what the offset on the weights will add to each sum
        for k in range(0, count, step):
            x = load(source + k, count - k, step)
            codes = convert(nearest_integer(x / peak * largest_code), format)
            store(pointer(packed + HEADER, format) + k, codes)
            if has_offset:
                excess = dot(fill(CODE_OFFSET, format, step), codes, excess)
        store(pointer(packed, FLOAT32), every(peak, per_lane) / largest_code)
        store(pointer(packed + FIRST_SUMS, INT32), 0 - excess)

    return copy if packing is FLOATS else quantise


def choose_packing(input_bytes: int, int8: bool) -> Packing:
    """16-bit floats lose next to nothing as int16; float32 stays as it is unless asked.

    bfloat16's own dot product is no faster than VNNI's for int16.
    """
    if int8:
        return BYTES
    return WORDS if input_bytes == 2 and TARGET.has_pair_dot else FLOATS
