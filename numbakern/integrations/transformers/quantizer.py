"""The two ways in: transformers' quantiser interface, and `quantize_model`."""

import re
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer

from ...runtime.machine import memory_bytes
from . import checkpoint, surgery
from .config import METHOD, Int8Config, already_quantised, method_of
from .experts import Quantised, Recipe
from .selection import Selection, select, tied_head

Model = TypeVar("Model", bound=PreTrainedModel)


class _QuantizeOnArrival(ConversionOps):
    """Puts each weight's codes aside, and gives the model a stand-in that takes no memory.

    The model so keeps its float structure while transformers initialises and ties it.
    """

    def __init__(self, quantizer: "Int8Quantizer") -> None:
        self.quantizer = quantizer

    def convert(self, input_dict: dict[str, Any], model: Any = None, **_: Any) -> dict[str, Any]:
        results = {}
        for name, value in input_dict.items():
            results[name] = weight = value[0] if isinstance(value, list) else value
            if name in self.quantizer.awaited:
                expected = model.get_parameter(name)
                if weight.shape != expected.shape:
                    raise ValueError(
                        f"{name} has shape {list(weight.shape)}, not {list(expected.shape)}"
                    )
                self.quantizer.arrived[name] = surgery.quantised(
                    name, weight, self.quantizer.awaited[name]
                )
                results[name] = weight.new_zeros(()).expand(weight.shape)
        return results


def _warn_if_too_large(model: Any, weights: Any) -> None:
    needed = sum(
        p.numel() * (1 if name in weights else p.itemsize) for name, p in model.named_parameters()
    )
    if (memory := memory_bytes()) and needed > memory:
        warnings.warn(
            f"this model needs {needed / 1e9:.1f} GB even in int8, and there are "
            f"{memory / 1e9:.1f} GB of memory; use a smaller one, or quantise it on a larger "
            "machine and shard it",
            stacklevel=2,
        )


@register_quantizer(METHOD)
class Int8Quantizer(HfQuantizer):
    quantization_config: Int8Config
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Int8Config, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.selection: Selection = {}
        self.awaited: dict[str, Recipe | None] = {}
        self.arrived: dict[str, Quantised] = {}

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        places = device_map.values() if isinstance(device_map, dict) else [device_map]
        if any(place not in (None, "auto") and str(place) != "cpu" for place in places):
            raise ValueError(
                f"device_map is {device_map!r}, but numbakern runs on the CPU; leave it out"
            )

    def update_device_map(self, device_map: Any) -> Any:
        return None  # "auto" included: all on the CPU

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        entries, config = checkpoint.contents(checkpoint_files), self.quantization_config
        if self.pre_quantized:
            selection = checkpoint.saved_selection(model, entries)
            _warn_if_too_large(model, surgery.weight_names(selection))
            surgery.swap(model, selection, surgery.placeholders, config.activation_dtype)
            checkpoint.check(model, entries)
            unwanted = {
                re.escape(key.partition(".")[2]) + "$" for key in checkpoint.tripwires(model)
            }
            model._keys_to_ignore_on_load_unexpected = {
                *(model._keys_to_ignore_on_load_unexpected or ()),
                *unwanted,
            }
            return
        checkpoint.refuse_quantised(entries)
        self.selection = select(model, config)
        self.awaited = surgery.weight_names(self.selection)
        _warn_if_too_large(model, self.awaited)
        self.awaited.pop(f"{tied_head(model)}.weight", None)  # it is quantised from the embedding

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.awaited

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeOnArrival(self)

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> Any:
        return (
            [] if self.pre_quantized else weight_conversions
        )  # ours are saved as the model has them

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        def source(name: str, weight: Tensor, recipe: Recipe | None) -> Quantised:
            return self.arrived.pop(name, None) or surgery.quantised(name, weight, recipe)

        # A layer that the checkpoint lacks, such as a new head, has yet to be trained.
        new = {
            name
            for name in self.awaited
            if not getattr(model.get_parameter(name), "_is_hf_initialized", False)
        }
        selection = {
            name: recipe for name, recipe in self.selection.items() if f"{name}.weight" not in new
        }
        surgery.swap(model, selection, source, self.quantization_config.activation_dtype)
        self.selection, self.awaited = {}, {}

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        return model.state_dict() | checkpoint.tripwires(model), {}


def quantize_model(model: Model, config: Int8Config | None = None, **options: Any) -> Model:
    """Quantise a transformers model that is in memory, in place, and return it.

    Takes an `Int8Config` or its arguments. Raises ValueError, and changes nothing, if the model is
    already quantised, has nothing to quantise, or has experts that numbakern cannot compute.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, but is a {type(model).__name__}")
    if config is not None and (options or not isinstance(config, Int8Config)):
        raise TypeError("pass an Int8Config as config, or its arguments by name, but not both")
    if method := method_of(getattr(model.config, "quantization_config", None)):
        raise already_quantised(method)
    quantizer = Int8Quantizer(config or Int8Config(**options), pre_quantized=False)
    quantizer.selection = select(model, quantizer.quantization_config)
    for name in surgery.weight_names(quantizer.selection):
        weight = model.get_parameter(name).detach()
        if not weight.is_cpu or weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(
                f"{name} is {weight.dtype} on {weight.device}; load it on the CPU, in 16 or 32 bits"
            )
        if not all(extreme.isfinite() for extreme in weight.aminmax()):
            raise ValueError(
                f"{name} holds inf or NaN, which int8 cannot; repair the weights first"
            )
    flags: Any = model
    flags.is_quantized, flags.quantization_method, flags.hf_quantizer = True, METHOD, quantizer
    quantizer.postprocess_model(model)
    return model
