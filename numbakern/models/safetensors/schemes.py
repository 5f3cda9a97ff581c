"""What a `quantization_config` lets the files hold, and which of its settings are refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

METHOD, FORMAT_VERSION = "numbakern", 2  # of our own checkpoints
KEYS = ("quantization_config", "compression_config")  # early compressed-tensors used the second
REMEDY = "load the model's float or GGUF release instead"
_NAMES = {"gptq": "GPTQ", "awq": "AWQ"}
_PACKED = "pack-quantized"  # several codes to an int32
_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")  # a code to a byte
_FEATURES = {
    "sparsity_config": "sparsity",
    "moe_sparsity_config": "sparsity",
    "transform_config": "transforms",
    "kv_cache_scheme": "a quantised key-value cache",
}


class Scheme(NamedTuple):
    """Each matrix's dtype and scales tell which of `formats` it has, if it is not float."""

    formats: frozenset[str] = frozenset()
    int8_activations: torch.dtype | None = None  # for weights of the format "int8"
    packed_bits: frozenset[int] = frozenset()  # the widths of the codes that lie in int32


def _refusal(what: str) -> ValueError:
    return ValueError(f"it uses {what}, which numbakern cannot run; {REMEDY}")


def _insist(settings: Mapping[str, Any], key: str, *allowed: Any, meaning: str = "") -> None:
    """A setting that is absent counts as None."""
    if (value := settings.get(key)) not in allowed:
        raise _refusal(f"{meaning} ({key} is {value!r})" if meaning else f"{key} = {value!r}")


def _settings(config: Mapping[str, Any]) -> Any:
    parts = (part for part in (config, config.get("text_config")) if isinstance(part, Mapping))
    return next((part[key] for part in parts for key in KEYS if part.get(key)), None)


def is_ours(config: Mapping[str, Any]) -> bool:
    settings = _settings(config)
    return isinstance(settings, Mapping) and settings.get("quant_method") == METHOD


def recognises(config: Mapping[str, Any]) -> bool:
    """Whether a config.json is of a model that another library quantised.

    That includes the methods that `read` refuses, so that it can name them.
    """
    return _settings(config) is not None and not is_ours(config)


def _fp8(settings: Mapping[str, Any]) -> Scheme:
    _insist(settings, "weight_block_size", None, [128, 128])
    _insist(settings, "fmt", None, "e4m3")
    _insist(settings, "expert_dtype", None, "fp8")
    return Scheme(frozenset({"FP8_block", "FP8_row"}))


def _format(weights: Mapping[str, Any], is_packed: bool) -> str:
    _insist(weights, "symmetric", None, True, meaning="asymmetric zero points")
    # The others reorder only while they calibrate.
    _insist(weights, "actorder", None, False, "weight", "static", meaning="activation reordering")
    _insist(weights, "sub_block_structure", None)
    kind, bits, strategy = (weights.get(key) for key in ("type", "num_bits", "strategy"))
    in_nibbles = is_packed and bits == 4
    match kind, bits, strategy:
        case "float", 8, "channel" | "tensor" if not is_packed:
            return "FP8_row"
        case "float", 8, "block" if not is_packed:
            _insist(weights, "block_structure", [128, 128], "128x128")
            return "FP8_block"
        case "int", int(), "channel" | "tensor" if 2 <= bits <= 8:
            return "W4A16_row" if in_nibbles else "int8"
        case "int", int(), "group" if 2 <= bits <= 8:
            _insist(weights, "group_size", 32, 64, 128)
            return f"{'W4A16' if in_nibbles else 'int8'}_{weights['group_size']}"
    what = f"{kind} weights of {bits} bits with the strategy {strategy!r}"
    raise _refusal(f"{what}, as {_PACKED}" if is_packed else what)


def _compressed_tensors(settings: Mapping[str, Any]) -> Scheme:
    for key, feature in _FEATURES.items():
        if settings.get(key):
            raise _refusal(f"{feature} ({key})")
    groups = settings.get("config_groups")
    if not isinstance(groups, Mapping) or not groups:
        raise ValueError("its quantization_config has no config_groups")
    formats, packed_bits, int8_inputs = set(), set(), []
    for name, group in groups.items():
        if not isinstance(group, Mapping) or not isinstance(group.get("weights"), Mapping):
            raise _refusal(f"a group that describes no weights ({name})")
        owner = group if group.get("format") else settings
        is_packed = owner.get("format") == _PACKED
        formats.add(format := _format(group["weights"], is_packed))
        _insist(group, "output_activations", None, meaning="quantised outputs")
        _insist(owner, "format", _PACKED, *_UNPACKED)
        if is_packed:
            packed_bits.add(group["weights"]["num_bits"])
        if format == "int8":
            int8_inputs.append(bool(group.get("input_activations")))
    activations = torch.int8 if all(int8_inputs) else None
    return Scheme(frozenset(formats), activations, frozenset(packed_bits))


def read_scheme(config: Mapping[str, Any]) -> Scheme:
    """Raises ValueError for a method or a setting that we cannot honour."""
    match settings := _settings(config):
        case None:
            return Scheme()
        case {"quant_method": "mxfp4"}:
            return Scheme(frozenset({"MXFP4_apart"}))
        case {"quant_method": "fp8"}:
            return _fp8(settings)
        case {"quant_method": "compressed-tensors"}:
            return _compressed_tensors(settings)
        case {"quant_method": str(method)}:
            raise _refusal(f"the method {_NAMES.get(method, method)}")
        case {"load_in_8bit": _}:
            raise _refusal("the method bitsandbytes")
    raise _refusal("a quantization_config that names no quant_method")
