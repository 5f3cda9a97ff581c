"""GGUF's Q8_0: [scale: 2][codes: 32]."""

from .record import Factor, WeightFormat, whole_bytes

Q8_0 = WeightFormat("Q8_0", 32, 34, codes=(whole_bytes(2),), scale=Factor(0))
