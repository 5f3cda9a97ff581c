"""How a weight or a moment is kept in 16 bits without losing small updates.

A rounding is a pair of kernel functions:

    read(values, extra, count) -> vector
    write(values, extra, vector, count, noise)

`values` points at the tensor, `extra` at whatever else the rounding stores, and `noise` holds 16
random bits in each lane.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...codegen import (
    ABSENT,
    FLOAT16,
    FLOAT32,
    INT16,
    INT32,
    LANES,
    Format,
    Pointer,
    Vector,
    convert,
    end_to_end,
    fill,
    inline,
    lane_numbers,
    load,
    pointer,
    rearranged,
    reinterpret,
    round_to,
    store,
    where,
)

# Elements at a time: two registers, so that one has work while the other waits for a root.
WIDTH = 2 * LANES
_NAN_BITS = 0x7FC00000  # adding to any other NaN could carry into the sign, and make it a zero
_GOLDEN = 0x9E3779B1  # 2**32 over the golden ratio: consecutive multiples lie far apart
_UPPER_HALF = -1 << 16

_first_half, _second_half = rearranged(range(LANES)), rearranged(range(LANES, WIDTH))


@inline
def _scramble(bits: Vector) -> Vector:
    bits = (bits ^ bits >> 16) * 0x85EBCA6B
    return bits ^ bits >> 15


@inline
def noise_key(key: int, step: int) -> Vector:
    """Where in the sequence of noise a tensor's first lanes lie at this step."""
    start = _scramble(_scramble(fill(key + step * _GOLDEN, INT32, WIDTH)) ^ key >> 32)
    return start + lane_numbers(WIDTH) * _GOLDEN


@inline
def sequence_at(key: Vector, element: int) -> Vector:
    """Evenly spread numbers for the elements from this one on, which differ at every step."""
    return key + element * _GOLDEN


@inline
def noise_at(key: Vector, element: int) -> Vector:
    """32 random bits for each of them."""
    return _scramble(sequence_at(key, element))


@inline
def _bits(x: Vector) -> Vector:
    single = convert(x, FLOAT32)
    return where(single != single, _NAN_BITS, reinterpret(single, INT32))


@inline
def _read(values: Pointer, extra: Pointer, count: int) -> Vector:
    return load(values, count, WIDTH)


@inline
def _write_nearest(values: Pointer, extra: Pointer, x: Vector, count: int, noise: Vector) -> None:
    store(values, x, count)


@inline
def _write_stochastic(
    values: Pointer, extra: Pointer, x: Vector, count: int, noise: Vector
) -> None:
    store(values, _bits(x) + noise, count)


@inline
def _read_pairs(values: Pointer, extra: Pointer, count: int) -> Vector:
    """The even elements and then the odd ones, which takes no shuffle."""
    pairs = reinterpret(load(pointer(values, INT16), count, WIDTH), INT32)
    return reinterpret(end_to_end(pairs << 16, pairs & _UPPER_HALF), FLOAT32)


@inline
def _write_pairs(values: Pointer, extra: Pointer, x: Vector, count: int, noise: Vector) -> None:
    # Rounding cannot spoil a NaN here: one that is made of bfloat16 numbers has no low bits.
    bits = reinterpret(x, INT32)
    bits += 0x7FFF + (bits >> 16 & 1)
    pairs = _first_half(bits) >> 16 | _second_half(bits) & _UPPER_HALF
    store(pointer(values, INT16), reinterpret(pairs, INT16), count)


@inline
def _read_split(values: Pointer, extra: Pointer, count: int) -> Vector:
    high, low = load(values, count, WIDTH), convert(load(extra, count, WIDTH), INT32)
    # No write leaves a negative remainder under a zero. One that the user zeroed would read as NaN.
    low = where((high == 0.0) & (low < 0), 0, low)
    return reinterpret(reinterpret(high, INT32) + low, FLOAT32)


@inline
def _write_split(values: Pointer, extra: Pointer, x: Vector, count: int, noise: Vector) -> None:
    # Ties round away from zero, so that the remainder always fits a signed 16-bit number.
    bits = _bits(x)
    store(values, bits + 0x8000, count)
    store(extra, bits, count)


@inline
def _read_copy(values: Pointer, extra: Pointer, count: int) -> Vector:
    weight, master = load(values, count, WIDTH), load(extra, count, WIDTH)
    return where(round_to(master, FLOAT16) == weight, master, weight)  # unless written from outside


@inline
def _write_copy(values: Pointer, extra: Pointer, x: Vector, count: int, noise: Vector) -> None:
    store(values, x, count)
    store(extra, x, count)


@dataclass(frozen=True, eq=False)
class Rounding:
    name: str
    read: Callable[..., Any] = field(repr=False)
    write: Callable[..., Any] = field(repr=False)
    extra: Format = ABSENT


NEAREST = Rounding("nearest", _read, _write_nearest)
# In place of NEAREST, where all that a step reads and writes is bfloat16.
PAIRS = Rounding("nearest, in pairs", _read_pairs, _write_pairs)
STOCHASTIC = Rounding("stochastic", _read, _write_stochastic)  # bfloat16
SPLIT_MASTER = Rounding("split master", _read_split, _write_split, INT16)  # bfloat16
COPIED_MASTER = Rounding("copied master", _read_copy, _write_copy, FLOAT32)  # float16
