"""A slot in 8 bits: codes in the parameter's shape, and a scale for each block.

Blocks never cross a row (an index of the first dimension), so a shard or a sparse update has whole
blocks. A vector is one row.

    row 0  |---- 256 ----|---- 256 ----|- 88 -|      scales[0, 0:3]
    row 1  |---- 256 ----|---- 256 ----|- 88 -|      scales[1, 0:3]

A code is the top of a float32's bits, down to three bits of its fraction, counted up from those of
a small `bias`. So neighbouring codes are 6 to 12% apart, except near zero, and coding takes no
table, root or division:

    value = |scale| * (float(bits(bias) + (code << 20)) - bias)

A block that holds a negative number has a negative scale, spends a code's top bit on the sign, and
has a bias of 2**-15. Any other has 2**-31, which gives a second moment the square of that range.
Scales are powers of two: a value that does not change then keeps its place on the grid.
"""

import math

import torch
from torch import Tensor

from ...codegen import (
    FLOAT32,
    INT16,
    INT32,
    LANES,
    Pointer,
    Vector,
    convert,
    inline,
    largest,
    load,
    multiply_add,
    rearranged,
    reinterpret,
    store,
    where,
)
from .roundings import WIDTH

BLOCK = 256
SCALE_DTYPE = torch.bfloat16  # which holds any power of two
_SHIFT = 20
_SIGN, _MAGNITUDE, _EXPONENT = -(1 << 31), (1 << 31) - 1, 0xFF << 23
_ONE = 127 << 23
_SIGNED_BIAS, _UNSIGNED_BIAS = _ONE - (15 << 23), _ONE - (31 << 23)
_HEADROOM = (1 << _SHIFT) + (1 << 12)  # so that the largest value, with the bias, can round up
_SMALLEST_SCALE = _ONE - (90 << 23)  # under which no code stands for a denormal
_TOO_LARGE = (254 << 23) - _HEADROOM  # its scale would have no inverse
_NAN = 0x7FC00000

in_every_lane = rearranged([0] * WIDTH)


def rows_and_width(shape: torch.Size) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def scales_shape(shape: torch.Size) -> torch.Size:
    rows, width = rows_and_width(shape)
    return torch.Size((rows, -(-width // BLOCK)))


@inline
def _larger(a: Vector, b: Vector) -> Vector:
    return where(a > b, a, b)


@inline
def _by_sign(scale: Vector, if_signed: int, if_not: int) -> Vector:
    bits = reinterpret(scale, INT32)
    return where(bits < 0, if_signed, (bits & 0) + if_not)


@inline
def _size(x: Vector) -> Vector:
    return reinterpret(x, INT32) & _MAGNITUDE


@inline
def read_codes(codes: Pointer, scale: Vector, count: int) -> Vector:
    """`scale`, here and below, has one lane."""
    code, size = convert(load(codes, count, WIDTH), INT32), reinterpret(_size(scale), FLOAT32)
    bias = _by_sign(scale, _SIGNED_BIAS, _UNSIGNED_BIAS)
    steps = code & in_every_lane(_by_sign(scale, 0x7F, 0xFF))
    biased = reinterpret((steps << _SHIFT) + in_every_lane(bias), FLOAT32)
    offset = 0.0 - reinterpret(bias, FLOAT32) * size
    value = multiply_add(biased, in_every_lane(size), in_every_lane(offset))
    sign = code & in_every_lane(reinterpret(scale, INT32) & _SIGN)
    return reinterpret(reinterpret(value, INT32) | sign, FLOAT32)


@inline
def scale_of(values: Pointer, count: int) -> Vector:
    """For `count` float32 numbers. It is NaN if one of them is not finite."""
    # Read as unsigned, the largest is the lowest negative number, if there is one.
    top = unsigned_top = reinterpret(load(values, count), INT32)
    for i in range(LANES, count, LANES):
        bits = reinterpret(load(values + i, count - i), INT32)
        top = _larger(top, bits)
        unsigned_top = where(unsigned_top ^ _SIGN > bits ^ _SIGN, unsigned_top, bits)
    most = largest(_larger(top, unsigned_top & _MAGNITUDE))
    power = where(most < _SMALLEST_SCALE, _SMALLEST_SCALE, most + _HEADROOM & _EXPONENT)
    sign = largest(unsigned_top >> 31) << 31
    return reinterpret(where(most < _TOO_LARGE, power, _NAN) | sign, FLOAT32)


@inline
def noise_for_codes(sequence: Vector) -> tuple[Vector, Vector]:
    """Twice 20 bits. x * (2x + 1) takes each value once, and mixes enough at half a hash's cost."""
    bits = sequence * (sequence + sequence + 1)
    return bits >> 32 - _SHIFT, bits & (1 << _SHIFT) - 1


@inline
def _saturated(bits: Vector) -> Vector:
    """As int16, of which a register takes twice as many. Signs and zeros stay."""
    return convert(_larger(where(bits > 0x7FFF, 0x7FFF, bits), (bits & 0) - 0x8000), INT16)


@inline
def write_codes(codes: Pointer, scale: Vector, x: Vector, count: int, noise: Vector) -> None:
    """Rounded to nearest, 0.999 v would be v again. So there is `noise`."""
    inverse = in_every_lane(reinterpret(2 * _ONE - _size(scale), FLOAT32))
    bias = in_every_lane(_by_sign(scale, _SIGNED_BIAS, _UNSIGNED_BIAS))
    biased = multiply_add(reinterpret(_size(x), FLOAT32), inverse, reinterpret(bias, FLOAT32))
    steps = convert(reinterpret(biased, INT32) + noise >> _SHIFT, INT16)
    steps -= convert(bias >> _SHIFT, INT16)
    # A positive second moment must not become zero, since rules divide by its root.
    least = convert(in_every_lane(_by_sign(scale, 0, 1)), INT16)
    bits = _saturated(reinterpret(x, INT32))
    store(codes, _larger(steps, where(bits < least, bits, least)) | bits >> 8 & 0x80, count)


def _in_blocks(values: Tensor) -> Tensor:
    rows, width = rows_and_width(values.shape)
    padded = torch.nn.functional.pad(values.reshape(rows, width), (0, -width % min(BLOCK, width)))
    return padded.view(*scales_shape(values.shape), min(BLOCK, width))


def _from_blocks(blocks: Tensor, shape: torch.Size) -> Tensor:
    return blocks.flatten(1)[:, : rows_and_width(shape)[1]].reshape(shape).contiguous()


def _bias(is_signed: Tensor) -> Tensor:
    return torch.where(is_signed, _SIGNED_BIAS, _UNSIGNED_BIAS).int()


def encode(values: Tensor) -> tuple[Tensor, Tensor]:
    """Codes and scales in plain torch, rounded to nearest."""
    x = _in_blocks(values.float())
    most = (x.view(torch.int32) & _MAGNITUDE).amax(-1, keepdim=True)
    is_signed = x.signbit().any(-1, keepdim=True)
    power = (most + _HEADROOM & _EXPONENT).clamp(min=_SMALLEST_SCALE)
    size, bias = power.where(most < _TOO_LARGE, _NAN).view(torch.float32), _bias(is_signed)
    biased = x.abs() / size + bias.view(torch.float32)
    steps = biased.view(torch.int32) - bias + (1 << _SHIFT - 1) >> _SHIFT
    codes = steps.maximum((x > 0) & ~is_signed) | x.signbit().int() << 7
    scales = torch.where(is_signed, -size, size).squeeze(-1)
    return _from_blocks(codes.to(torch.int8), values.shape), scales.to(SCALE_DTYPE)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """The float32 numbers that they stand for, in plain torch."""
    code, scale = _in_blocks(codes).int(), scales.float()[..., None]
    is_signed = scale.signbit()
    steps, bias = torch.where(is_signed, code & 0x7F, code & 0xFF), _bias(is_signed)
    size = (((steps << _SHIFT) + bias).view(torch.float32) - bias.view(torch.float32)) * scale.abs()
    return _from_blocks(torch.where(is_signed & (code < 0), -size, size), codes.shape)
