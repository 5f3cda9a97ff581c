"""`Int8Linear` dressed as an `nn.Linear`, for model code and PEFT, which look inside one.

They cast activations to `weight.dtype`, multiply by `weight` themselves, or add to it. Raw codes
would make all of that silently wrong. So here `weight` is a stand-in for the float matrix: it has
the model's dtype, gives the right values if something does read it, and refuses to be written.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ...quantized import linear
from . import _compat
from ._compat import tree_leaves, tree_map_only


class ReadOnlyError(RuntimeError):
    """Something has tried to change an int8 weight."""


def _refuse_write(*_: Any) -> NoReturn:
    raise ReadOnlyError(
        "an int8 weight cannot be changed, so an adapter cannot be merged into it; keep it "
        "unmerged, or merge it into the float model and quantise that"
    )


class ReadOnlyWeight(Tensor):
    """A float tensor that is computed each time that its values are needed."""

    _compute: Callable[[], Tensor]
    __torch_function__ = _compat.NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, like: Tensor, dtype: torch.dtype, compute: Callable[[], Tensor]) -> Any:
        self = _compat.wrapper_tensor(cls, like, dtype)
        self._compute = compute
        return _compat.mark_loaded(self)  # so that transformers does not try to fill it

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it."""

    data = property(lambda self: self, _refuse_write)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if any(isinstance(v, cls) for v in tree_leaves(_compat.written(func, args, kwargs or {}))):
            _refuse_write()
        args, kwargs = tree_map_only(cls, lambda weight: weight._compute(), (args, kwargs or {}))
        result = func(*args, **kwargs)
        if func.is_view:  # or a write to the view would be lost in silence
            return tree_map_only(Tensor, lambda view: cls(view, view.dtype, lambda: view), result)
        return result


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
        like = self.codes.T if self.is_transposed else self.codes
        return ReadOnlyWeight(like, self.weight_dtype, self.dequantized)

    @weight.setter
    def weight(self, _: Tensor) -> None:
        _refuse_write()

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
