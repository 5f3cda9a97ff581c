"""`Int8Linear`, the dense layer."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..runtime._compat import BUFFERS, PARAMETERS
from ..runtime.tensors import FLOAT_DTYPES
from .linear_op import linear
from .module import QuantizedModule
from .stored import MAX_CHANNELS
from .tensor import QuantizedWeight
from .weights import is_int8, quantize

_BLANK = (
    "this Int8Linear holds only zeros, and its weight is frozen, so training will not change that; "
    "fill it with load_state_dict, or make it with Int8Linear.from_float"
)


def check_size(name: str, size: int, most: int = MAX_CHANNELS) -> None:
    if not isinstance(size, int) or not 1 <= size <= most:
        raise ValueError(f"{name} is {size!r}; it must be an integer from 1 to {most}")


class Dense(QuantizedModule):
    """The work of a linear layer, for a class that other code takes for a float one."""

    weight: Any  # float once it has been unfrozen or replaced
    bias: Any
    activation_dtype: torch.dtype | None
    is_transposed = False  # whether `weight` is [in, out]
    codes_key = "weight"  # in the state dict

    def _stored_as(self) -> dict[str, tuple[str, str]]:
        return {"weight": (self.codes_key, "scales")}

    def _own(self) -> Any:
        if (weight := self._writable().get("weight")) is None:
            raise AttributeError("this layer's weight is no longer int8")
        return weight

    codes = property(
        lambda self: self._own().codes0, lambda self, new: self._set_part("weight", codes=new)
    )
    scales = property(
        lambda self: self._own().scales0, lambda self, new: self._set_part("weight", scales=new)
    )

    def __setattr__(self, name: str, value: Any) -> None:
        """As in the state dict, an int8 tensor under the weight's name is its codes."""
        if getattr(value, "dtype", None) is torch.int8 and name in self._writable():
            self.codes = value.detach()
        else:
            super().__setattr__(name, value)

    def forward(self, x: Tensor) -> Tensor:
        own = self.__dict__[PARAMETERS]
        try:
            weight, bias = own["weight"], own["bias"]
        except KeyError:  # pruning and parametrisations compute them
            weight, bias = self.weight, self.bias
        if type(weight) is not QuantizedWeight or not weight.is_writable:
            return nn.functional.linear(x, weight.T if self.is_transposed else weight, bias)
        y = linear(x, weight.codes0, weight.scales0, bias, is_int8(self.activation_dtype), "int8")
        if not is_dynamo_compiling() and self._if_blank:
            self._warn_if_blank(weight.codes0, x)
        return y

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Older pickles of a transformers model have the weight's dtype beside its buffers."""
        if dtype := state.pop("weight_dtype", None):
            state.update(codes_key="codes", on_unfreeze=None)
        is_old = "scales" in state[BUFFERS]
        super().__setstate__(state)
        if is_old:
            settings = {"activation_dtype": self.activation_dtype, "dtype": dtype or torch.float32}
            self.weight.become(self.weight.replace(is_transposed=self.is_transposed, **settings))


class Int8Linear(Dense, nn.Linear):
    """A linear layer with int8 weights, which are read in place and never expanded.

    `weight` is a frozen `QuantizedWeight` over `codes`, int8 [out, in], and `scales` [out]. The
    state dict is gpt-fast's: those two as `weight` and `scales`, and an optional `bias` that can be
    trained. The input is [..., in] in bfloat16, float16 or float32.
    `activation_dtype=torch.int8` rounds it to 8 bits in small groups, for more speed.

    >>> layer = Int8Linear.from_float(torch.nn.Linear(64, 32))
    >>> layer(torch.randn(5, 64)).shape
    torch.Size([5, 32])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        activation_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        nn.Module.__init__(self)  # nn.Linear's would allocate the float weight
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        is_int8(activation_dtype)
        self.in_features, self.out_features = in_features, out_features
        self.activation_dtype = activation_dtype
        codes = torch.zeros(out_features, in_features, dtype=torch.int8, device=device)
        scales = torch.ones(out_features, dtype=torch.float32, device=device)
        self.hold("weight", QuantizedWeight.of_int8(codes, scales, torch.float32, activation_dtype))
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
        layer = cls._sharing(codes, scales, linear.bias, activation_dtype, linear.weight.dtype)
        return layer.train(linear.training)

    @classmethod
    def _sharing(
        cls,
        codes: Tensor,
        scales: Tensor,
        bias: Tensor | None,
        activation_dtype: torch.dtype | None,
        dtype: torch.dtype | None = None,
    ) -> Self:
        layer = cls(
            codes.shape[1], codes.shape[0], activation_dtype=activation_dtype, device="meta"
        )
        codes, scales = codes.detach().contiguous(), scales.detach().contiguous()
        dtype = dtype or (scales.dtype if scales.dtype in FLOAT_DTYPES else torch.float32)
        layer.hold("weight", QuantizedWeight.of_int8(codes, scales, dtype, activation_dtype))
        layer._if_blank = ""
        if bias is not None:
            layer.bias = bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias, False)
        return layer

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, activation_dtype={self.activation_dtype}"
        )
