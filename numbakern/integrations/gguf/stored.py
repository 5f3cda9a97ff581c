"""Where weights lie: views of a read-only map. Writing to one would crash the process."""

from functools import cache
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor


class Matrix(NamedTuple):
    """The model's weight is `decoded[row_order][:, column_order]`; None keeps the file's order."""

    type: str  # GGUF's name, such as "Q4_K" or "BF16"
    shape: tuple[int, ...]  # [rows, columns]
    data: Tensor  # uint8 [rows, row_bytes]
    row_order: Tensor | None = None  # int64 [rows]
    column_order: Tensor | None = None  # int64 [columns]

    def dequantize(self) -> Tensor:
        weight = decode(self.type, self.data)
        if self.row_order is not None:
            weight = weight[self.row_order]
        return weight if self.column_order is None else weight[:, self.column_order]


class Stack(NamedTuple):
    """One projection of every expert in a layer."""

    type: str
    shape: tuple[int, ...]  # [E, out, in], whatever transformers' layout
    views: tuple[Tensor, ...]  # uint8: one [E, out, row_bytes], or E of [out, row_bytes]

    def dequantize(self) -> Tensor:
        return torch.cat([decode(self.type, view) for view in self.views]).view(self.shape)


class Experts(NamedTuple):
    gate: Stack  # [E, I, D]
    up: Stack  # [E, I, D]
    down: Stack  # [E, D, I]
    gate_bias: Tensor | None = None  # fp32 [E, I]
    up_bias: Tensor | None = None  # fp32 [E, I]
    down_bias: Tensor | None = None  # fp32 [E, D]


def decode(type_name: str, data: Tensor) -> Tensor:
    """uint8 [..., row_bytes] -> fp32 [..., columns], in memory of its own."""
    values = gguf.dequantize(data.numpy(), gguf.GGMLQuantizationType[type_name])
    return torch.from_numpy(values.copy() if type_name == "F32" else values)


@cache
def can_decode(kind: gguf.GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
