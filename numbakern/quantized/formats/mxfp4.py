"""MXFP4: 4-bit floats, with a power of two for each 32.

GGUF has [exponent: 1][codes: 16]. In gpt-oss's safetensors the exponents are a tensor of their own,
and neighbours share a byte.
"""

from .record import Apart, Factor, WeightFormat, packed

_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12)  # so that they are integers; the exponent's bias makes up
_ZERO = 12  # small unsigned codes multiply fastest
_TABLE = tuple(_ZERO + sign * size for sign in (1, -1) for size in _DOUBLED)

MXFP4 = WeightFormat(
    "MXFP4",
    32,
    17,
    codes=(packed(4, 1, 16),),
    table=_TABLE,
    zero=_ZERO,
    scale=Factor(0, is_exponent=True),
)
MXFP4_APART = WeightFormat(
    "MXFP4_apart",
    32,
    16,
    codes=(packed(4, 0, 1),),
    table=_TABLE,
    zero=_ZERO,
    scale=Apart(32, is_exponent=True),
)
