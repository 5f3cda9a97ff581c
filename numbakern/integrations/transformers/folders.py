"""Checks of a model's files that must come before transformers builds anything from them."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_SETTINGS = ("config", "generation_config", "tokenizer_config", "model.safetensors.index")
_LAYERS = re.compile(r"(^|_)(layers?|blocks|depths?)$")
_ALWAYS_QUICK = 1024  # layers or experts to build; some share their weights, or have none


def check_settings(folder: Path) -> None:
    """transformers would pass over an unreadable generation config, and names no cause."""
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"{folder} is not a folder with a config.json; give a model's folder or hub name"
        )
    for file in filter(Path.is_file, (folder / f"{name}.json" for name in _SETTINGS)):
        try:
            values = json.loads(file.read_text(encoding="utf-8"))
        except ValueError as error:
            raise ValueError(
                f"cannot read {file}: {error}; save it as JSON, in UTF-8 with no byte-order mark"
            ) from None
        if not isinstance(values, dict):
            raise ValueError(f"{file} must hold a JSON object; fetch or save it again")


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
        else:
            continue
        if count > max(most, _ALWAYS_QUICK):
            raise ValueError(
                f"{key} is {count} in config.json, which the model's files cannot hold; correct it"
            )
