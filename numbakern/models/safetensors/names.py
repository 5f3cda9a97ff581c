"""The files' tensors under the names that transformers' models have in memory."""

import re
from collections.abc import Callable

from torch import Tensor

# Kernels scale their inputs token by token, and the model computes its rotary frequencies.
_NEEDLESS = re.compile(
    r"[._](input_scale|input_zero_point|activation_scale)$|rotary_emb\.inv_freq$|^(model\.)?mtp\."
)
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_SUFFIX = re.compile(r"(?<=\.weight)_\w+$|$")  # as in weight_scale


def renamed(
    tensors: dict[str, Tensor], rename: Callable[[str], str | None], drafts: range
) -> dict[str, Tensor]:
    """Without input scales, the layers that only draft tokens, and those that get no name."""
    found = {}
    for key, tensor in tensors.items():
        layer, stem = _LAYER.match(key), _SUFFIX.sub("", key)
        if _NEEDLESS.search(key) or (layer and int(layer[1]) in drafts):
            continue
        if (name := rename(stem)) is None:
            continue
        if (name := name + key[len(stem) :]) in found:
            raise ValueError(f"{key} and another tensor both stand for {name}")
        found[name] = tensor
    return found


def draft_layers(config: dict[str, object]) -> range:
    layers, drafts = config.get("num_hidden_layers"), config.get("num_nextn_predict_layers")
    return (
        range(layers, layers + drafts) if type(layers) is int and type(drafts) is int else range(0)
    )
