"""`Int8Linear` dressed as an `nn.Linear`, for model code and PEFT, which look inside one.

They cast activations to `weight.dtype`, multiply by `weight` themselves, or add to it. Raw codes
would make all of that silently wrong. So here `weight` is a `QuantizedWeight` over the codes.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...quantized import linear
from ...quantized.read_only import refuse_write
from ...quantized.tensor import QuantizedWeight
from . import _compat


class Int8Dense(linear.Int8Linear):
    """Its state dict is `codes`, `scales` and perhaps `bias`."""

    codes: Tensor
    bias: Any
    ties: Sequence[_compat.Tie] = ()  # those that a head had with the embedding
    is_transposed = False  # whether `weight` is [in, out]
    _codes_key = "codes"

    def __init__(
        self,
        original: Any,
        codes: Tensor,
        scales: Tensor,
        activation_dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = codes.shape
        self.activation_dtype, self.weight_dtype = activation_dtype, original.weight.dtype
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_parameter("bias", original.bias)
        self.train(original.training)

    def dequantized(self) -> Tensor:
        weight = (self.codes * self.scales[:, None]).to(self.weight_dtype)
        return weight.T if self.is_transposed else weight

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():  # which drops the work if only the dtype is used
            return self.dequantized()
        weight = QuantizedWeight.of_int8(
            self.codes, self.scales, self.weight_dtype, self.activation_dtype
        )
        # Marked, so that transformers does not try to fill it.
        return _compat.mark_loaded(weight.replace(is_transposed=self.is_transposed))

    @weight.setter
    def weight(self, _: Tensor) -> None:
        refuse_write()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, recurse)


class Int8Linear(Int8Dense, nn.Linear):
    """In place of an `nn.Linear`."""


class Int8Conv1D(Int8Dense, Conv1D):
    """In place of GPT-2's kind of linear layer."""

    is_transposed = True
    nf = property(lambda self: self.out_features)
    nx = property(lambda self: self.in_features)
    __repr__ = nn.Module.__repr__
