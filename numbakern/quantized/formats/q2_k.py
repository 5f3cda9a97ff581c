"""GGUF's Q2_K: [4-bit scales and minima: 16][codes: 64][their scale: 2][their minimum: 2]."""

from .record import Bits, Factor, WeightFormat, packed

Q2_K = WeightFormat(
    "Q2_K",
    256,
    84,
    codes=(packed(2, 16, 32),),
    group=16,
    scale=Factor(80, (Bits(4, lambda i: (i // 16, 0)),)),
    minimum=Factor(82, (Bits(4, lambda i: (i // 16, 4)),)),
)
