"""`Int8Linear`, the dense layer."""

from typing import Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..runtime._compat import BUFFERS, PARAMETERS
from .linear_op import linear
from .stored import MAX_CHANNELS
from .weights import Int8Module, is_int8, quantize

_BLANK = (
    "this Int8Linear holds only zeros, and its weight is frozen, so training will not change that; "
    "fill it with load_state_dict, or make it with Int8Linear.from_float"
)


def check_size(name: str, size: int, most: int = MAX_CHANNELS) -> None:
    if not isinstance(size, int) or not 1 <= size <= most:
        raise ValueError(f"{name} is {size!r}; it must be an integer from 1 to {most}")


class Int8Linear(Int8Module):
    """A linear layer with int8 weights, which are read in place and never expanded.

    The state dict is gpt-fast's: `weight` int8 [out, in] and `scales` [out], both frozen, and an
    optional `bias` that can be trained. The input is [..., in] in bfloat16, float16 or float32.
    `activation_dtype=torch.int8` rounds it to 8 bits in small groups, for more speed.

    >>> layer = Int8Linear.from_float(torch.nn.Linear(64, 32))
    >>> layer(torch.randn(5, 64)).shape
    torch.Size([5, 32])
    """

    weight: Tensor
    scales: Tensor
    bias: nn.Parameter | None
    _codes_key = "weight"

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        activation_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        is_int8(activation_dtype)
        self.in_features, self.out_features = in_features, out_features
        self.activation_dtype = activation_dtype
        shape = (out_features, in_features)
        self.register_buffer("weight", torch.zeros(shape, dtype=torch.int8, device=device))
        self.register_buffer("scales", torch.ones(out_features, dtype=torch.float32, device=device))
        self.register_parameter(
            "bias", nn.Parameter(torch.zeros(out_features, device=device)) if bias else None
        )
        self._if_blank = _BLANK

    @classmethod
    def from_float(cls, linear: nn.Linear, *, activation_dtype: torch.dtype | None = None) -> Self:
        """Quantise a float layer, which is left as it was. The bias is shared with it."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, but is a {type(linear).__name__}")
        codes, scales = quantize(linear.weight, "linear.weight")
        return cls._sharing(codes, scales, linear.bias, activation_dtype).train(linear.training)

    @classmethod
    def _sharing(
        cls,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        activation_dtype: torch.dtype | None,
    ) -> Self:
        layer = cls(
            codes.shape[1], codes.shape[0], activation_dtype=activation_dtype, device="meta"
        )
        layer.weight, layer.scales = codes.detach().contiguous(), scales.detach().contiguous()
        layer._if_blank = ""
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, False)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        buffers = self.__dict__[BUFFERS]
        try:
            bias = self.__dict__[PARAMETERS]["bias"]
        except KeyError:  # pruning and parametrisations compute it
            bias = self.bias
        codes, int8 = buffers[self._codes_key], is_int8(self.activation_dtype)
        y = linear(x, codes, buffers["scales"], bias, int8, "int8")
        if not is_dynamo_compiling() and self._if_blank:
            self._warn_if_blank(codes, x)
        return y

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activation_dtype={self.activation_dtype}"
        )
