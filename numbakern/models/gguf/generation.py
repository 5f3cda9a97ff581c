"""What ends a generation, and the sampling that the model's makers recommend."""

from typing import Any

from .metadata import Metadata
from .vocabulary import Vocabulary


def _sampling(keys: Metadata) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if keys.get("temp", None) != 0:
        for name, key in {"temperature": "temp", "top_p": "top_p", "min_p": "min_p"}.items():
            if keys.get(key, 0) != 0:
                options[name] = keys.positive(key)
        if "top_k" in keys:
            options["top_k"] = max(keys.count("top_k", least=-1), 0)
    if options:
        options["do_sample"] = True
    if "penalty_repeat" in keys:
        options["repetition_penalty"] = keys.positive("penalty_repeat", 1.0)
    return options


def read_generation(metadata: Metadata, vocabulary: Vocabulary) -> dict[str, Any]:
    """As a generation_config.json would have it."""
    options = _sampling(metadata.under("general.sampling"))
    known = range(len(vocabulary.tokens))
    if (key := "tokenizer.ggml.suppress_tokens") in metadata:
        options["suppress_tokens"] = [i for i in metadata.array(key, int) if i in known]
    return options | {
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": vocabulary.stops or None,
        "pad_token_id": vocabulary.roles.get("pad"),
    }
