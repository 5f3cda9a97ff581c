"""What a format's record means, in plain torch: the specification of the generated decoders."""

import torch
from torch import Tensor

from .formats.record import Apart, Bits, Factor, WeightFormat


def _integers(blocks: Tensor, fields: tuple[Bits, ...], count: int) -> Tensor:
    total, low_bits = torch.zeros(count, dtype=torch.int32), 0
    for width, place in fields:
        byte, shift = torch.tensor([place(i) for i in range(count)], dtype=torch.int32).T
        total = total | (blocks[..., byte].int() >> shift & (1 << width) - 1) << low_bits
        low_bits += width
    return total.to(torch.int8).int()  # eight bits are signed


def _power_of_two(exponents: Tensor) -> Tensor:
    return (2.0 ** (exponents.double() - 128)).float()


def _factor(blocks: Tensor, factor: Factor, count: int) -> Tensor:
    number = blocks[..., factor.byte : factor.byte + 2 - factor.is_exponent].contiguous()
    value = _power_of_two(number) if factor.is_exponent else number.view(torch.float16).float()
    if factor.bits:
        value = value * (_integers(blocks, factor.bits, count) - factor.zero)
    return factor.sign * value


def dequantize(format: WeightFormat, codes: Tensor, scales: Tensor | None = None) -> Tensor:
    """The float32 weights [..., N, K] of `codes` [..., N, stored elements]."""
    if not format.codes:
        weights = codes.float()
    else:
        blocks = codes.view(torch.uint8).unflatten(-1, (-1, format.block_bytes))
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
