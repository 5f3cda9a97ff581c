"""GGUF's 2-bit grids, whose points have eight weights.

IQ2_XXS  [scale: 2] and for each 32 weights [codes: 4][4 x 7 signs and a 4-bit scale: 4]
IQ2_XS   [scale: 2][9-bit codes, each with 7 signs: 64][4-bit scales: 8]
IQ2_S    [scale: 2][codes' low bytes: 32][signs: 32][their 2 high bits: 8][4-bit scales: 8]
"""

from .record import Bits, Factor, Grid, WeightFormat, packed, per_group, seven_signs, whole_bytes


def _scale(bits: Bits) -> Factor:
    return Factor(0, (bits,), zero=-0.5, times=0.25)


IQ2_XXS = WeightFormat(
    "IQ2_XXS",
    256,
    66,
    codes=(Bits(8, lambda i: (2 + i // 32 * 8 + i // 8 % 4, 0)),),
    grid=Grid(8, largest=43, signs=seven_signs(6, stride=8)),
    scale=_scale(Bits(4, lambda i: (9 + i // 32 * 8, 4))),
)
IQ2_XS = WeightFormat(
    "IQ2_XS",
    256,
    74,
    codes=(Bits(9, lambda i: (2 + i // 8 * 2, 0)),),
    grid=Grid(8, largest=43, signs=Bits(7, lambda i: (3 + i // 8 * 2, 1))),
    group=16,
    scale=_scale(per_group(packed(4, 66, 1), 16)),
)
IQ2_S = WeightFormat(
    "IQ2_S",
    256,
    82,
    codes=(per_group(whole_bytes(2), 8), per_group(packed(2, 66, 1), 8)),
    grid=Grid(8, largest=43, signs=per_group(whole_bytes(34), 8)),
    group=16,
    scale=_scale(per_group(packed(4, 74, 1), 16)),
)
