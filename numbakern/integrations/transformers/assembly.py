"""Building a model around weights that stay where they lie."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from ...models.safetensors import schemes
from ...moe.experts import Experts
from . import _compat, completeness, methods, native
from .config import METHOD, Int8Config
from .deferred import under_own_names
from .placing import Weight, place
from .quantizer import Int8Quantizer


def empty_model(config: PreTrainedConfig, dtype: torch.dtype) -> Any:
    """The causal language model that it describes, in float, with its parameters on meta."""
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        for key in schemes.KEYS:
            vars(part).pop(key, None)
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    except Exception as error:  # a bad field raises whatever its first use does
        raise ValueError(f"transformers cannot build a language model of it: {error}") from error
    _compat.widen_what_needs_float32(model, dtype)
    with torch.device("cpu"):
        _compat.compute_buffers(model)
    return model.eval()


def _asked_for(tensors: Mapping[str, Weight]) -> torch.dtype | None:
    """The activations that a checkpoint was made for, such as W8A8's."""
    weights = (w.w1 if isinstance(w, Experts) else w for w in tensors.values())
    return next(filter(None, (getattr(w, "activation_dtype", None) for w in weights)), None)


def assemble(
    model: Any,
    tensors: Mapping[str, Weight],
    generation_config: GenerationConfig | None = None,
    activation_dtype: torch.dtype | None = None,
    saved: Int8Config | None = None,
) -> PreTrainedModel:
    """Fill an empty model.

    `tensors` has a `QuantizedWeight`, or a plain tensor to copy, for each parameter and persistent
    buffer, and an `Experts` for each module of experts. A tied head needs no entry. Raises
    ValueError for a tensor that is missing, left over or of the wrong shape.

    `saved` is the config of a checkpoint of ours, which another class may have written. If it is of
    version 1, the tensors must be writable.
    """
    config_of_ours = copy.deepcopy(saved) or Int8Config()
    config_of_ours.activation_dtype = activation_dtype = activation_dtype or _asked_for(tensors)
    if saved is None:
        config_of_ours.format_version = 2
    quantizer = Int8Quantizer(config_of_ours, pre_quantized=True)
    if saved is not None:
        tensors = under_own_names(model, tensors, [])
    place(model, tensors, activation_dtype, is_writable=config_of_ours.format_version == 1)
    state = model.state_dict(keep_vars=True)
    completeness.refuse_missing([name for name, tensor in state.items() if tensor.is_meta])
    if generation_config is not None:
        model.generation_config = copy.deepcopy(generation_config)
    _compat.save_names_as_they_are(model)
    model.is_quantized, model.quantization_method, model.hf_quantizer = True, METHOD, quantizer
    model.config.quantization_config = quantizer.quantization_config
    native.install(model)
    methods.install(model)
    return model
