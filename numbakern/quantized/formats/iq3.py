"""GGUF's 3-bit grids, whose points have four weights.

IQ3_XXS  [scale: 2][codes: 64] and for each 32 weights [4 x 7 signs and a 4-bit scale: 4]
IQ3_S    [scale: 2][codes' low bytes: 64][their ninth bits: 8][signs: 32][4-bit scales: 4]
"""

from .record import Bits, Factor, Grid, WeightFormat, packed, per_group, seven_signs, whole_bytes

_LOW_BYTES = per_group(whole_bytes(2), 4)

IQ3_XXS = WeightFormat(
    "IQ3_XXS",
    256,
    98,
    codes=(_LOW_BYTES,),
    grid=Grid(4, largest=62, signs=seven_signs(66, stride=4)),
    scale=Factor(0, (Bits(4, lambda i: (69 + i // 32 * 4, 4)),), zero=-0.5, times=0.5),
)
IQ3_S = WeightFormat(
    "IQ3_S",
    256,
    110,
    codes=(_LOW_BYTES, per_group(packed(1, 66, 1), 4)),
    grid=Grid(4, largest=15, signs=per_group(whole_bytes(74), 8)),
    scale=Factor(0, (per_group(packed(4, 106, 1), 32),), zero=-0.5, times=2),
)
