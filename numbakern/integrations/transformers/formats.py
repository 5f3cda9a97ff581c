"""Checkpoints hold a `QuantizedWeight` as plain tensors, in version 2 named `NAME.FORMAT.PART`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ...moe.experts import Experts
from ...quantized.tensor import QuantizedWeight
from .checkpoint import count_orders
from .placing import Weight

PART = re.compile(r"(.*\.(?:weight|w\d))\.(\w+)\.((?:codes|scales)\d+|row_order|column_order)")
OF_EXPERTS = re.compile(rf"(.*)\.int8\.({'|'.join(Experts._fields)})")
_EXPERTS_BIAS = re.compile(r".*\.int8\.bias\d")


def flattened(model: Any) -> dict[str, Tensor]:
    """The state dict in plain tensors, for writing only: they may be views of a read-only map."""

    def is_same(*names: str) -> bool:
        return len({id(model.get_parameter_or_buffer(name)) for name in names}) == 1

    state = model.state_dict()
    for name in filter(_EXPERTS_BIAS.fullmatch, list(state)):
        state[name] = state[name].float()
    for name in [name for name, tensor in state.items() if isinstance(tensor, QuantizedWeight)]:
        weight = state.pop(name)
        source = model.all_tied_weights_keys.get(name)
        if not source or not is_same(name, source):
            for key, part in weight.parts().items():
                # With a storage each, or transformers would copy them to set them apart.
                own = from_dlpack(part.contiguous().view(torch.uint8)).view(part.dtype)
                state[f"{name}.{weight.stored.format.name}.{key}"] = own
    for name, source in model.all_tied_weights_keys.items():
        if {name, source} <= state.keys() and is_same(name, source):
            state[name] = state[source]  # int8 embeddings, each of which has made its own rows
    return state


def _weight(name: str, format: str, parts: dict[str, Tensor]) -> QuantizedWeight:
    counts = {kind: sum(key.startswith(kind) for key in parts) for kind in ("codes", "scales")}
    try:
        codes = [parts.pop(f"codes{i}") for i in range(counts["codes"] or 1)]
        scales = [parts.pop(f"scales{i}") for i in range(counts["scales"])]
        return QuantizedWeight(format, codes, scales or None, **parts)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"{name} is damaged ({cause}); fetch or save the model again") from None


def gathered(tensors: Mapping[str, Tensor]) -> dict[str, Weight]:
    """A checkpoint of either version, as `assemble` takes it."""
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
