"""compressed-tensors' symmetric 8-bit groups: int8 codes, and a scale for each group."""

import torch

from .record import Apart, WeightFormat, whole_bytes

INT8_GROUPS = tuple(
    WeightFormat(
        f"int8_{group}", 1, 1, codes=(whole_bytes(0),), scale=Apart(group), dtype=torch.int8
    )
    for group in (32, 64, 128)
)
