"""Our own format, and gpt-fast's: int8 codes, and a scale for each row."""

import torch

from .record import Apart, WeightFormat, whole_bytes

INT8 = WeightFormat("int8", 1, 1, codes=(whole_bytes(0),), scale=Apart(), dtype=torch.int8)
