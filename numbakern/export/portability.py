"""Keys that numbakern honours, but that llama.cpp does not read for some architecture."""

import warnings

from ..models.gguf.keys import Keys


def warn_of_unread(architecture: str, keys: Keys) -> None:
    """Of those whose value is not the one that llama.cpp takes anyway."""
    assumed: Keys = {"rope.scaling.yarn_beta_fast": 32, "rope.scaling.yarn_beta_slow": 1}
    if architecture in ("llama", "phi3"):
        window = keys.get(key := "attention.sliding_window", 0)
        assumed[key] = max(window, keys["context_length"])
    if architecture == "smollm3":
        assumed["attention.rope_pattern"] = [n % 4 != 3 for n in range(keys["block_count"])]
    for key, value in assumed.items():
        if keys.get(key, value) != value:
            warnings.warn(
                f"llama.cpp does not read {architecture}.{key}, which is {keys[key]}, so its "
                "results can differ from this model's; numbakern does read it",
                stacklevel=1,
            )
