"""The methods of PEFT's objects that hold quantised weights. Each object gets them by itself."""

from typing import Any

import torch
from torch import Tensor, nn

from ...subclassing import extend
from .. import floats
from . import _compat, experts, merging


def on_dense(base: Any) -> type:
    class Layer(base):
        def merge(self, *args: Any, **kwargs: Any) -> None:
            merging.merge_dense(self, super().merge, *args, **kwargs)

        def unmerge(self) -> None:
            merging.unmerge_dense(self, super().unmerge)

    return Layer


def on_experts(base: Any) -> type:
    """Each method asks again, since the experts may have become float."""

    class Layer(base):
        def get_param(self) -> Tensor:
            if not experts.is_on_quantized(self):
                return super().get_param()
            return experts.outline(self.get_base_layer(), self.parameter_name)

        def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if not experts.is_on_quantized(self) or kwargs.get("adapter_names"):  # PEFT refuses it
                return super().forward(x, *args, **kwargs)
            kwargs.pop("adapter_names", None)
            if self.disable_adapters and self.merged:
                self.unmerge()
            adapters = experts.with_those_of(self, kwargs.pop("adapters", None))
            return self.base_layer(x, *args, adapters=adapters, **kwargs)

        def merge(self, *args: Any, **kwargs: Any) -> None:
            if not experts.is_on_quantized(self):
                return super().merge(*args, **kwargs)
            with torch.no_grad():
                merging.merge_experts(self, *args, **kwargs)

        def unmerge(self) -> None:
            merging.unmerge_experts(self, super().unmerge)

    return Layer


def tuner(base: Any) -> type:
    class Tuner(base):
        def requires_grad_(self, requires_grad: bool = True) -> Any:
            return floats.set_trainable(self, requires_grad)

        def merge_and_unload(self, *args: Any, **kwargs: Any) -> Any:
            with merging.unloading(self.model):
                return super().merge_and_unload(*args, **kwargs)

        def unload(self) -> Any:
            with merging.unloading(self.model):
                return super().unload()

    return Tuner


def install(model: nn.Module) -> None:
    for module in model.modules():
        if _compat.is_kind_of(module, "BaseTuner"):
            extend(module, tuner)
        elif experts.is_on_quantized(module):
            extend(module, on_experts)
        elif _compat.is_kind_of(module, "BaseTunerLayer") and merging.is_on_dense(module):
            extend(module, on_dense)
