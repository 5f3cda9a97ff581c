"""Weights that are not quantised."""

import torch

from .record import WeightFormat

F32 = WeightFormat("F32", 1, 4, dtype=torch.float32)
F16 = WeightFormat("F16", 1, 2, dtype=torch.float16)
BF16 = WeightFormat("BF16", 1, 2, dtype=torch.bfloat16)
