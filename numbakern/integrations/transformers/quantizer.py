"""The two ways in: transformers' quantiser interface, and `quantize_model`."""

import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantizer

from ...runtime.machine import memory_bytes
from . import _compat, checkpoint, completeness, floats, formats, methods, native, surgery
from .adapters.files import without_empty_layers
from .config import METHOD, Int8Config, already_quantised, method_of
from .deferred import Deferred, Version1, Version2
from .experts import Quantised
from .selection import Layout, Selection, select, tied_head

Model = TypeVar("Model", bound=torch.nn.Module)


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
            if name not in self.quantizer.awaited:
                continue
            layout = self.quantizer.awaited[name]
            if weight.shape == model.get_parameter(name).shape:
                self.quantizer.arrived[name] = surgery.quantised(name, weight, layout)
                results[name] = weight.new_zeros(()).expand(weight.shape)
            else:  # transformers raises, unless it was told to ignore mismatched sizes
                del self.quantizer.awaited[name]
                self.quantizer.resized.add(name)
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
        self.awaited: dict[str, Layout] = {}
        self.arrived: dict[str, Quantised] = {}
        self.shapes: dict[str, torch.Size] = {}  # of the model's tensors, before loading
        self.resized: set[str] = set()  # those that have another shape in the checkpoint
        self.loading: tuple[Any, Any] | None = None  # the model and its files, until it is prepared
        self.deferred: Deferred | None = None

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
        self.loading = model, checkpoint_files

    def update_weight_conversions(self, weight_conversions: Any, *_: Any, **__: Any) -> Any:
        """The last call before loading, and the first that shows a `key_mapping`."""
        if self.loading is None:
            return [] if self.pre_quantized else weight_conversions
        (model, files), self.loading = self.loading, None
        key_mapping = checkpoint.asked_for(model, weight_conversions)
        needs_renaming = self._prepare(model, files, key_mapping)
        if not self.pre_quantized:
            return weight_conversions
        return checkpoint.renamings(weight_conversions) if needs_renaming else key_mapping

    def _prepare(self, model: Any, checkpoint_files: Any, key_mapping: list[Any]) -> bool:
        """Returns whether the checkpoint needs the renamings of the model's class."""
        entries, config = checkpoint.contents(checkpoint_files), self.quantization_config
        if not self.pre_quantized:
            checkpoint.refuse_quantised(entries)
            if config.format_version != 1:  # it has come from another model
                config.format_version = 1
        elif config.format_version == 2:
            if not entries:
                raise ValueError("a checkpoint of format 2 is read in place; pass its folder")
            self.deferred = Version2(model, Path(checkpoint_files[0]).parent, key_mapping)
        completeness.check_files(model, entries, checkpoint_files or ())
        entries, needs_renaming = checkpoint.as_in_model(model, entries, key_mapping)
        if self.deferred:
            checkpoint.check(model, entries)
        elif self.pre_quantized:
            # A state dict that is passed in memory is not shown to us, so there the config decides.
            saved = checkpoint.saved_selection(model, entries) if entries else select(model, config)
            _warn_if_too_large(model, surgery.weight_names(saved))
            self.deferred = Version1(model, saved)
            if entries:
                checkpoint.check(model, entries)
        else:
            self.selection = select(model, config)
            self.awaited = surgery.weight_names(self.selection)
            _warn_if_too_large(model, self.awaited)
            self.awaited.pop(f"{tied_head(model)}.weight", None)  # it comes from the embedding
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self.resized = {
            key
            for key, shape in self.shapes.items()
            if key in entries and entries[key].shape != list(shape)
        }
        return needs_renaming

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.awaited

    def get_quantize_ops(self) -> ConversionOps:
        return _QuantizeOnArrival(self)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        def source(name: str, weight: Tensor, layout: Layout) -> Quantised:
            return self.arrived.pop(name, None) or surgery.quantised(name, weight, layout)

        if self.loading:
            raise _compat.moved("update_weight_conversions")
        # A layer that the checkpoint lacks, such as a new head, has yet to be trained.
        new = completeness.check_loaded(model, self.shapes, self.resized, self.arrived.keys())
        selection = {
            name: layout
            for name, layout in self.selection.items()
            if new.isdisjoint(surgery.weight_names({name: layout}))
        }
        for name in self.arrived:
            if name.rpartition(".")[0] not in selection:
                raise ValueError(f"{name} fits the config, but its experts' other weight does not")
        surgery.swap(model, selection, source, self.quantization_config.activation_dtype)
        if self.deferred:
            self.deferred.finish(model, self.quantization_config.activation_dtype)
        self.selection, self.awaited, self.shapes, self.deferred = {}, {}, {}, None
        native.install(model)
        methods.install(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | str | None = None) -> Any:
        named = (
            getattr(torch, dtype) if isinstance(dtype, str) else dtype
        )  # as a config may have it
        floats.restore_model(model, named or model.dtype)
        methods.uninstall(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        if _compat.saves_only_adapter(model):
            return model.state_dict(), {}
        with without_empty_layers(model):
            return formats.flattened(model) | checkpoint.tripwires(model), {}


def quantize_model(model: Model, config: Int8Config | None = None, **options: Any) -> Model:
    """Quantise a transformers model that is in memory, in place, and return it.

    Takes an `Int8Config` or its arguments. PEFT's adapters stay in float. Raises ValueError, and
    changes nothing, if the model is already quantised, has nothing to quantise, or has experts
    that numbakern cannot compute.
    """
    base: Any = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    if not isinstance(base, PreTrainedModel):
        raise TypeError(f"model must be a transformers model, but is a {type(model).__name__}")
    if config is not None and (options or not isinstance(config, Int8Config)):
        raise TypeError("pass an Int8Config as config, or its arguments by name, but not both")
    if method := method_of(getattr(base.config, "quantization_config", None)):
        raise already_quantised(method)
    quantizer = Int8Quantizer(config or Int8Config(**options), pre_quantized=False)
    quantizer.selection = select(base, quantizer.quantization_config)
    names = surgery.weight_names(quantizer.selection)
    for name in names:
        weight = base.get_parameter(name).detach()
        if not weight.is_cpu or weight.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise ValueError(
                f"{name} is {weight.dtype} on {weight.device}; load it on the CPU, in 16 or 32 bits"
            )
        if not all(extreme.isfinite() for extreme in weight.aminmax()):
            raise ValueError(
                f"{name} holds inf or NaN, which int8 cannot; repair the weights first"
            )
    completeness.warn_if_never_loaded(base, names)
    base.is_quantized, base.quantization_method, base.hf_quantizer = True, METHOD, quantizer
    quantizer.postprocess_model(base)
    methods.install(model)  # for what PEFT has put around it
    return model
