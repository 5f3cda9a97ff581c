"""A model that also sees or hears, as its text model."""

import re
from collections.abc import Mapping
from typing import Any

from ..families import FAMILIES

# Its tensors' names in the files, and in a model that has only text.
PREFIXES = {
    r"^(model\.language_model|language_model\.model)\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
}
_OF_THE_WHOLE = ("dtype", "torch_dtype", "quantization_config", "compression_config")
_TEXT_TYPES = {"lfm2_vl": "lfm2"}  # of those that do not just add "_text"


def text_config(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """None unless it wraps a native family, and passes text to that as it is."""
    outer, inner = str(config.get("model_type")), config.get("text_config")
    if (kind := _TEXT_TYPES.get(outer, f"{outer}_text")) not in FAMILIES or type(inner) is not dict:
        return None
    tie = {key: config[key] for key in config.keys() & {"tie_word_embeddings"}}
    whole = {key: config[key] for key in _OF_THE_WHOLE if config.get(key)}
    return tie | inner | whole | {"model_type": kind}


def text_name(name: str, has_towers: bool) -> str | None:
    """None for a tower's tensor."""
    for pattern, prefix in PREFIXES.items():
        if re.match(pattern, name):
            return re.sub(pattern, prefix, name)
    return None if has_towers and not name.startswith("lm_head.") else name
