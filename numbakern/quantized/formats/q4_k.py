"""GGUF's Q4_K: [scale: 2][minimum: 2][6-bit scales and minima of 8 groups: 12][codes: 128].

Q5_K has 32 bytes of fifth bits before the codes.
"""

from .record import Bits, Factor, WeightFormat, packed


def _six_bits(first: int, shift: int) -> tuple[Bits, Bits]:
    """Groups 0 to 3 lie whole in four bytes from `first`. The others' high bits lie above them,
    and their low bits at `shift` in bytes 12 to 15.
    """
    return (
        Bits(4, lambda i: (first + i // 32, 0) if i < 128 else (8 + i // 32, shift)),
        Bits(2, lambda i: (first + i // 32 % 4, 4 if i < 128 else 6)),
    )


_SCALE, _MINIMUM = Factor(0, _six_bits(4, 0)), Factor(2, _six_bits(8, 4))

Q4_K = WeightFormat("Q4_K", 256, 144, codes=(packed(4, 16, 32),), scale=_SCALE, minimum=_MINIMUM)
Q5_K = WeightFormat(
    "Q5_K", 256, 176, codes=(packed(4, 48, 32), packed(1, 16, 32)), scale=_SCALE, minimum=_MINIMUM
)
