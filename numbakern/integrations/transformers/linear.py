"""Making a model's dense layers int8 in place, and float again, so that all who hold one follow."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ...quantized.linear import Dense, Int8Linear

_SETTINGS = ("activation_dtype", "codes_key", "on_unfreeze")


class Int8Conv1D(Dense, Conv1D):
    """GPT-2's kind of linear layer, which PEFT tells from `nn.Linear` by its class."""

    is_transposed = True
    nf = property(lambda self: self.weight.shape[1])
    nx = property(lambda self: self.weight.shape[0])


_INT8_CLASSES = {nn.Linear: Int8Linear, Conv1D: Int8Conv1D}


def make_int8(layer: Any) -> None:
    """For a module that has been given an int8 weight. An embedding needs no other class."""
    if kind := _INT8_CLASSES.get(type(layer)):
        layer.__class__ = kind
        settings = layer.weight.activation_dtype, "codes", None
        vars(layer).update(zip(_SETTINGS, settings, strict=True))


def make_float(layer: Any) -> None:
    """For a layer whose weight has become float."""
    for name in _SETTINGS:
        vars(layer).pop(name, None)
    if layer.is_transposed:
        vars(layer).update(nx=layer.nx, nf=layer.nf)
    layer.__class__ = Conv1D if layer.is_transposed else nn.Linear
