"""`Int8Linear` dressed as an `nn.Linear`, for model code and PEFT, which look inside one.

They cast activations to `weight.dtype`, multiply by `weight` themselves, or add to it. Raw codes
would make all of that silently wrong. So here `weight` is a stand-in for the float matrix: it has
the model's dtype, gives the right values if something does read it, and refuses to be written.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ...quantized import linear


def _refuse_write(*_: Any) -> NoReturn:
    raise RuntimeError(
        "an int8 weight cannot be changed, so an adapter cannot be merged into it; keep it "
        "unmerged, or merge it into the float model and quantise that"
    )


class ReadOnlyWeight(Tensor):
    """A float tensor that is computed each time that its values are needed."""

    _compute: Callable[[], Tensor]
    _is_hf_initialized = True  # so that transformers does not try to fill it
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, like: Tensor, dtype: torch.dtype, compute: Callable[[], Tensor]) -> Any:
        self: Any = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), dtype=dtype, device=like.device
        )
        self._compute = compute
        return self

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it."""

    data = property(lambda self: self, _refuse_write)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = dict(
            zip((argument.name for argument in func._schema.arguments), args, strict=False)
        )
        for argument in func._schema.arguments:
            values = tree_leaves((given | (kwargs or {})).get(argument.name))
            if argument.is_write and any(isinstance(value, cls) for value in values):
                _refuse_write()
        args, kwargs = tree_map_only(cls, lambda weight: weight._compute(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if func.is_view:  # or a write to the view would be lost in silence
            return tree_map_only(Tensor, lambda view: cls(view, view.dtype, lambda: view), result)
        return result


class Int8Linear(linear.Int8Linear, nn.Linear):
    """Its state dict is `codes`, `scales` and perhaps `bias`."""

    codes: Tensor
    bias: Any
    _codes_key = "codes"

    def __init__(
        self,
        original: nn.Linear,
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

    @property
    def weight(self) -> Tensor:
        def dequantize() -> Tensor:
            return (self.codes * self.scales[:, None]).to(self.weight_dtype)

        if torch.compiler.is_compiling():  # which drops the work if only the dtype is used
            return dequantize()
        return ReadOnlyWeight(self.codes, self.weight_dtype, dequantize)

    @weight.setter
    def weight(self, _: Tensor) -> None:
        _refuse_write()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.weight_dtype = fn(torch.empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(fn, recurse)
