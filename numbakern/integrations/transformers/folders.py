"""Checks of a model's files that must come before transformers builds anything from them."""

import re
from collections.abc import Iterator
from typing import Any

from ...quantized.stored import MAX_CHANNELS

_LAYERS = re.compile(r"(^|_)(layers?|blocks|depths?)$")
_SIZES = re.compile(r"^num_labels$|_(size|dim|rank|heads|groups?)$")
_ALWAYS_QUICK = 1024  # layers or experts to build; some share their weights, or have none


def _integers(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, int]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _integers(value, f"{prefix}{key}.")
        elif isinstance(value, int):
            yield prefix + key, value


def check_counts(config: dict[str, Any], shapes: list[list[int]]) -> None:
    """Each layer has a tensor of its own, and each expert a tensor or a row of one."""
    longest = max((size for shape in shapes for size in shape), default=1 << 20)
    for key, count in _integers(config):
        name = key.rpartition(".")[2]
        if _LAYERS.search(name):
            most = len(shapes)
        elif name.endswith("experts"):
            most = max(len(shapes), longest)
        elif _SIZES.search(name):
            most = max(MAX_CHANNELS, longest)
        else:
            continue
        if count > max(most, _ALWAYS_QUICK):
            raise ValueError(
                f"{key} is {count} in config.json, which the model's files cannot hold; correct it"
            )
