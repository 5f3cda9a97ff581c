"""What a weight format must say for itself. Kernels, gradients and sharding know only this.

A row of weights is a run of blocks, and within a block

    weight[i] = scale[i] * (table[code[i]] - zero) - minimum[i]

or, where one code picks a `Grid`'s point for several neighbours,

    weight[i] = scale[i] * sign[i] * points[code[i]][i % size]

The record says where in the block's bytes each of those lies. The kernels' decoder is generated
from that, and `quantized.reference` reads it in plain torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch


class Bits(NamedTuple):
    """`width` bits of an integer. `place(i)` is their byte, and their shift in it, for weight i.

    Only a grid's codes and signs may run on into the next byte.
    """

    width: int
    place: Callable[[int], tuple[int, int]]


class Factor(NamedTuple):
    """A float16 at `byte` of the block, `times` a constant. With `bits`, lowest first, it is also
    multiplied by that integer less `zero`, which may differ from one group of weights to the next.
    """

    byte: int
    bits: tuple[Bits, ...] = ()
    zero: float = 0
    times: float = 1
    is_exponent: bool = False  # one byte e in place of the float16, for 2 ** (e - 128)


class Apart(NamedTuple):
    """Scales in a tensor of their own, each for so many `channels` of so many `rows`.

    That tensor is [rows, columns], or just [rows] if `channels` is 0, for one scale to a row.
    """

    channels: int = 0
    rows: int = 1
    is_exponent: bool = False


class Grid(NamedTuple):
    """The `gguf` package has its points, under the format's name.

    `signs` has a bit for each of eight weights, which is set for a negative one. If it has only
    seven, the eighth makes their count even.
    """

    size: int  # weights in a point
    largest: int
    signs: Bits


@dataclass(frozen=True, eq=False)  # hashed by identity, which is quick
class WeightFormat:
    name: str
    block: int  # weights; it divides 256
    block_bytes: int
    codes: tuple[Bits, ...] = ()  # lowest bits first; 8 are signed, but for a grid. Floats: none.
    zero: int = 0
    table: tuple[int, ...] = ()  # of 16, or none for the code itself
    grid: Grid | None = None
    scale: Factor | Apart | None = None
    minimum: Factor | None = None
    group: int = 32  # weights that share a scale: 16, or a multiple of 32
    dtype: torch.dtype = torch.uint8  # of the tensor that holds the blocks

    def __repr__(self) -> str:
        return self.name

    def channels(self, stored: int) -> int:
        """How many weights a row of `stored` elements of `dtype` holds."""
        return stored * self.dtype.itemsize // self.block_bytes * self.block

    def stored(self, channels: int) -> int:
        return channels // self.block * self.block_bytes // self.dtype.itemsize

    def scales_shape(self, rows: int, channels: int) -> tuple[int, ...]:
        assert isinstance(self.scale, Apart)
        if not self.scale.channels:
            return (rows,)
        return -(-rows // self.scale.rows), -(-channels // self.scale.channels)


def whole_bytes(first: int) -> Bits:
    return Bits(8, lambda i: (first + i, 0))


def packed(width: int, first: int, run: int) -> Bits:
    """From byte `first` on, a run of `run` bytes holds `run` weights in its lowest `width` bits,
    the next weights in the bits above, and so on. Then comes the next run.

        packed(4, first, 16):  byte     first   first + 1  ...  first + 15  first + 16
                               bits 0-3   w0       w1              w15         w32
                               bits 4-7   w16      w17             w31         w48
    """
    layers = 8 // width
    return Bits(
        width, lambda i: (first + i // (run * layers) * run + i % run, i // run % layers * width)
    )


def per_group(bits: Bits, group: int) -> Bits:
    """The same layout, for one integer to each `group` weights."""
    return Bits(bits.width, lambda i: bits.place(i // group))


def seven_signs(first: int, stride: int) -> Bits:
    """Four times seven bits from byte `first` on, and `stride` bytes later for the next 32."""
    return Bits(7, lambda i: divmod(8 * (first + i // 32 * stride) + i // 8 % 4 * 7, 8))
