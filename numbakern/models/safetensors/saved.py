"""Our own checkpoints. A weight is plain tensors, in version 2 named `NAME.FORMAT.PART`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...moe.experts import Experts
from ...quantized.tensor import QuantizedWeight
from .schemes import FORMAT_VERSION

PART = re.compile(r"(.*\.(?:weight|w\d))\.(\w+)\.((?:codes|scales)\d+|row_order|column_order)")
OF_EXPERTS = re.compile(rf"(.*)\.int8\.({'|'.join(Experts._fields)})")


def check_version(version: Any) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the checkpoint has format {version!r}, but this numbakern reads up to "
            f"{FORMAT_VERSION}; upgrade numbakern"
        )


def read_options(config: Mapping[str, Any]) -> torch.dtype | None:
    """The dtype of activations, which is all that the tensors themselves do not tell."""
    options = config["quantization_config"]
    check_version(options.get("format_version", 1))
    if (name := options.get("activation_dtype")) not in (None, "int8", "int16"):
        raise ValueError(f"activation_dtype is {name!r} in config.json; use null, int8 or int16")
    return getattr(torch, name) if name else None


def count_orders(weight: QuantizedWeight) -> int:
    return (weight.row_order is not None) + (weight.column_order is not None)


def _weight(name: str, format: str, parts: dict[str, Tensor]) -> QuantizedWeight:
    counts = {kind: sum(key.startswith(kind) for key in parts) for kind in ("codes", "scales")}
    try:
        codes = [parts.pop(f"codes{i}") for i in range(counts["codes"] or 1)]
        scales = [parts.pop(f"scales{i}") for i in range(counts["scales"])]
        return QuantizedWeight(format, codes, scales or None, **parts)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged ({cause}); fetch or save the model again") from None


def gathered(tensors: Mapping[str, Tensor]) -> dict[str, Tensor | Experts]:
    """The weights in a checkpoint of either version."""
    parts: dict[tuple[str, str], dict[str, Tensor]] = defaultdict(dict)
    weights: dict[str, Any] = {}
    for key, tensor in tensors.items():
        owner, _, last = key.rpartition(".")
        if match := PART.fullmatch(key):
            parts[match[1], match[2]][match[3]] = tensor
        elif last in ("codes", "scales") and f"{owner}.codes" in tensors:
            parts[f"{owner}.weight", "int8"][f"{last}0"] = tensor
        else:
            weights[key] = tensor
    for (name, format), found in parts.items():
        tripwire, weights[name] = weights.get(name), _weight(name, format, found)
        if tripwire is not None and tripwire.tolist() != [count_orders(weights[name])]:
            raise ValueError(f"{name} lacks its row or column order; fetch or save the model again")
    for name in {match[1] for match in map(OF_EXPERTS.fullmatch, weights) if match}:
        weights[name] = Experts(*(weights.pop(f"{name}.int8.{k}", None) for k in Experts._fields))
        weights.pop(f"{name}.down_proj", None)  # its tripwire
    return weights
