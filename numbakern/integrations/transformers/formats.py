"""A model's state dict as the plain tensors of our checkpoints."""

import re
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from ...quantized.tensor import QuantizedWeight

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
