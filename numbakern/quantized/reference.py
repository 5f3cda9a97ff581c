"""What a format's record means, in plain torch: the specification of the generated decoders."""

import torch
from torch import Tensor

from ._compat import grid_of
from .formats.record import Apart, Bits, Factor, Grid, WeightFormat


def _unsigned(blocks: Tensor, fields: tuple[Bits, ...], count: int) -> Tensor:
    total, low_bits = torch.zeros(count, dtype=torch.int32), 0
    for width, place in fields:
        byte, shift = torch.tensor([place(i) for i in range(count)], dtype=torch.int32).T
        words = blocks[..., byte].int()
        if (runs_on := shift + width > 8).any():
            words |= blocks[..., byte + runs_on].int() << 8
        total = total | (words >> shift & (1 << width) - 1) << low_bits
        low_bits += width
    return total


def _integers(blocks: Tensor, fields: tuple[Bits, ...], count: int) -> Tensor:
    return _unsigned(blocks, fields, count).to(torch.int8).int()  # eight bits are signed


def _on_grid(blocks: Tensor, format: WeightFormat, grid: Grid) -> Tensor:
    points, i = torch.tensor(list(grid_of(format.name))), torch.arange(format.block)
    sizes = points[_unsigned(blocks, format.codes, format.block) * grid.size + i % grid.size]
    signs = _unsigned(blocks, (grid.signs,), format.block)
    if grid.signs.width == 7:
        signs |= sum(signs >> bit & 1 for bit in range(7)) % 2 << 7
    return torch.where(signs >> i % 8 & 1 == 1, -sizes, sizes)


def _power_of_two(exponents: Tensor) -> Tensor:
    return (2.0 ** (exponents.double() - 128)).float()


def _factor(blocks: Tensor, factor: Factor, count: int) -> Tensor:
    number = blocks[..., factor.byte : factor.byte + 2 - factor.is_exponent].contiguous()
    value = _power_of_two(number) if factor.is_exponent else number.view(torch.float16).float()
    if factor.bits:
        value = value * (_integers(blocks, factor.bits, count) - factor.zero)
    return factor.times * value


def dequantize(format: WeightFormat, codes: Tensor, scales: Tensor | None = None) -> Tensor:
    """The float32 weights [..., N, K] of `codes` [..., N, stored elements]."""
    if not format.codes:
        weights = codes.float()
    else:
        blocks = codes.view(torch.uint8).unflatten(-1, (-1, format.block_bytes))
        if format.grid:
            integers = _on_grid(blocks, format, format.grid)
        else:
            integers = _integers(blocks, format.codes, format.block)
        if format.table:
            integers = torch.tensor(format.table)[integers]
        weights = (integers - format.zero).float()
        if isinstance(format.scale, Factor):
            weights = weights * _factor(blocks, format.scale, format.block)
        if format.minimum:
            weights = weights - _factor(blocks, format.minimum, format.block)
        weights = weights.flatten(-2)
    if not isinstance(apart := format.scale, Apart):
        return weights
    assert scales is not None
    scales = _power_of_two(scales) if apart.is_exponent else scales.float()
    if not apart.channels:
        return weights * scales[..., None]
    rows, channels = map(torch.arange, weights.shape[-2:])
    return weights * scales[..., rows[:, None] // apart.rows, channels // apart.channels]
