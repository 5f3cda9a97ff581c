"""GGUF's Q4_0, [scale: 2][codes: 16], and Q4_1, which adds a second float16 to each weight."""

from .record import Factor, WeightFormat, packed

Q4_0 = WeightFormat("Q4_0", 32, 18, codes=(packed(4, 2, 16),), zero=8, scale=Factor(0))
Q4_1 = WeightFormat(
    "Q4_1", 32, 20, codes=(packed(4, 4, 16),), scale=Factor(0), minimum=Factor(2, times=-1)
)
