"""The files' tensors under the names that the model has in memory."""

import re
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from ..transformers.checkpoint import renamings
from .schemes import REMEDY

# Kernels scale their inputs token by token, and the model computes its rotary frequencies.
_NEEDLESS = re.compile(
    r"[._](input_scale|input_zero_point|activation_scale)$|rotary_emb\.inv_freq$"
)
_DRAFT = re.compile(r"(model\.)?mtp\.")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_OF_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")
_SUFFIX = re.compile(r"(?<=\.weight)_\w+$|$")  # as in weight_scale


def _is_skipped(key: str, draft_layers: range) -> bool:
    layer = _LAYER.match(key)
    return bool(
        _NEEDLESS.search(key) or _DRAFT.match(key) or (layer and int(layer[1]) in draft_layers)
    )


def as_in_model(model: Any, tensors: dict[str, Tensor], drafts: int) -> dict[str, Tensor]:
    """Leaves out input scales, and the `drafts` layers after the last that predict further tokens.

    Experts that lie apart stay so. transformers' other conversions would need a copy.
    """
    conversions = get_model_conversion_mapping(model)
    rules = renamings(conversions)
    converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    known, renamed = model.state_dict().keys(), {}
    for key, tensor in tensors.items():
        if _is_skipped(key, range(layers, layers + drafts)):
            continue
        name = stem = _SUFFIX.sub("", key)
        for rule in rules:
            name = rule.rename_source_key(name)[0]
        if stem in known and name not in known:
            name = stem
        if not _OF_ONE_EXPERT.search(name) and any(
            c.rename_source_key(name)[1] for c in converters
        ):
            raise ValueError(f"{key} must be rearranged, so it cannot be read in place; {REMEDY}")
        if (name := name + key[len(stem) :]) in renamed:
            raise ValueError(f"{key} and another tensor both stand for {name}")
        renamed[name] = tensor
    return renamed
