"""GGUF's 4-bit codes into an uneven table.

IQ4_NL is laid out as Q4_0, and IQ4_XS as [scale: 2][6-bit scales: 2 high and 4 low][codes: 128].
"""

from .record import Factor, WeightFormat, packed, per_group

_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

IQ4_NL = WeightFormat("IQ4_NL", 32, 18, codes=(packed(4, 2, 16),), table=_TABLE, scale=Factor(0))
IQ4_XS = WeightFormat(
    "IQ4_XS",
    256,
    136,
    codes=(packed(4, 8, 16),),
    table=_TABLE,
    scale=Factor(0, (per_group(packed(4, 4, 1), 32), per_group(packed(2, 2, 1), 32)), zero=32),
)
