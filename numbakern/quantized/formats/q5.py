"""GGUF's Q5_0 and Q5_1: as Q4_0 and Q4_1, with four bytes of fifth bits before the codes."""

from .record import Factor, WeightFormat, packed

Q5_0 = WeightFormat(
    "Q5_0", 32, 22, codes=(packed(4, 6, 16), packed(1, 2, 1)), zero=16, scale=Factor(0)
)
Q5_1 = WeightFormat(
    "Q5_1",
    32,
    24,
    codes=(packed(4, 8, 16), packed(1, 4, 1)),
    scale=Factor(0),
    minimum=Factor(2, times=-1),
)
