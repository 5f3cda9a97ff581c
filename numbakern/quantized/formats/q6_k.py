"""GGUF's Q6_K: [low bits: 128][high bits: 64][int8 scales: 16][their scale: 2]."""

from .record import Factor, WeightFormat, packed, per_group, whole_bytes

Q6_K = WeightFormat(
    "Q6_K",
    256,
    210,
    codes=(packed(4, 0, 64), packed(2, 128, 32)),
    zero=32,
    group=16,
    scale=Factor(208, (per_group(whole_bytes(192), 16),)),
)
