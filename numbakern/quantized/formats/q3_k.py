"""GGUF's Q3_K: [third bits: 32][low bits: 64][6-bit scales: 8 and 4][their scale: 2]."""

from .record import Factor, WeightFormat, packed, per_group

Q3_K = WeightFormat(
    "Q3_K",
    256,
    110,
    codes=(packed(2, 32, 32), packed(1, 0, 32)),
    zero=4,
    group=16,
    scale=Factor(108, (per_group(packed(4, 96, 8), 16), per_group(packed(2, 104, 4), 16)), zero=32),
)
