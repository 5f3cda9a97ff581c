"""`Int8Linear` dressed as an `nn.Linear`, for model code and PEFT, which look inside one.

They cast activations to `weight.dtype`, multiply by `weight` themselves, or add to it. Raw codes
would make all of that silently wrong. So here `weight` is a `QuantizedWeight` over the codes.
"""

from collections.abc import Callable, Iterator, Sequence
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
    def weight(self) -> Tensor:  # type: ignore[override]
        if torch.compiler.is_compiling():  # which drops the work if only the dtype is used
            return self.dequantized()
        weight = QuantizedWeight.of_int8(
            self.codes, self.scales, self.weight_dtype, self.activation_dtype
        )
        weight = weight.replace(is_transposed=self.is_transposed)
        weight.on_thaw = self.become_float
        return _compat.mark_loaded(weight)  # so that transformers does not try to fill it

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif type(value) is nn.Parameter:
            self.become_float(value)
        elif getattr(value, "codes0", None) is not self.codes:
            refuse_write("assigning anything but a float Parameter")

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """Code that asks this very layer sees the weight, to read its device or to train it.

        Walks over a whole model do not come here, or pass `recurse=False`.
        """
        return iter([self.weight] * recurse + [*super().parameters(recurse)])

    def become_float(self, weight: nn.Parameter) -> None:
        """Turn into the layer that this one replaced, so that all who hold it follow."""
        layer: Any = self
        bias, is_transposed = self.bias, self.is_transposed
        del self.codes, self.scales, self.bias, self.activation_dtype, self.weight_dtype
        vars(self).pop("ties", None)
        layer.__class__ = Conv1D if is_transposed else nn.Linear
        if is_transposed:
            layer.nx, layer.nf = vars(self).pop("in_features"), vars(self).pop("out_features")
        layer.register_parameter("weight", weight)
        layer.register_parameter("bias", bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, recurse)


class Int8Linear(Int8Dense, nn.Linear):  # type: ignore[override]
    """In place of an `nn.Linear`."""


class Int8Conv1D(Int8Dense, Conv1D):
    """In place of GPT-2's kind of linear layer."""

    is_transposed = True
    nf = property(lambda self: self.out_features)
    nx = property(lambda self: self.in_features)
    __repr__ = nn.Module.__repr__
