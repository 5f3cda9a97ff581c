"""FP8 (e4m3), with a scale for each row or for each block of 128 x 128."""

import torch

from .record import Apart, WeightFormat

FP8_ROW = WeightFormat("FP8_row", 1, 1, scale=Apart(), dtype=torch.float8_e4m3fn)
FP8_BLOCK = WeightFormat("FP8_block", 1, 1, scale=Apart(128, rows=128), dtype=torch.float8_e4m3fn)
