"""Random weights in any format."""

import torch

from numbakern import QuantizedWeight
from numbakern.quantized.formats import WEIGHT_FORMATS
from numbakern.quantized.formats.record import Apart, Factor
from numbakern.quantized.reference import dequantize


def random_stored(name, *shape):
    """Codes of a weight format over their whole range, under scales that keep outputs near 1."""
    format, (*outer, channels) = WEIGHT_FORMATS[name], shape
    size = channels**-0.5
    if not format.codes:
        codes = (torch.randn(shape) * (size if format.scale is None else 50)).to(format.dtype)
        size /= 50
    else:
        codes = torch.randint(256, (*outer, channels // format.block, format.block_bytes))
        codes = codes.to(torch.uint8)
        largest = max(format.table, default=2 ** sum(bits.width for bits in format.codes))
        size /= (format.grid.largest * format.scale.times if format.grid else largest) / 3

    def numbers(shape, size, is_exponent):
        values = (torch.rand(shape) + 0.5) * size
        return (values.log2().round() + 128).to(torch.uint8) if is_exponent else values

    for factor in (format.scale, format.minimum):
        if isinstance(factor, Factor):
            steps = 2 ** sum(bits.width for bits in factor.bits) / 2 if factor.bits else 1
            values = numbers((*codes.shape[:-1], 1), size / steps, factor.is_exponent)
            values = values if factor.is_exponent else values.half().view(torch.uint8)
            codes[..., factor.byte : factor.byte + values.shape[-1]] = values
    codes = codes.view(*outer, -1).view(format.dtype)
    if not isinstance(format.scale, Apart):
        return codes, None
    scales_shape = (*outer[:-1], *format.scales_shape(outer[-1], channels))
    return codes, numbers(scales_shape, size, format.scale.is_exponent)


def random_weight(name, *shape, **options):
    """A `QuantizedWeight`, and the float64 weights that it stands for."""
    stored = random_stored(name, *shape)
    exact = dequantize(WEIGHT_FORMATS[name], *stored).double()
    return QuantizedWeight(name, *stored, **options), exact
