"""The rows of a JSON file or a data set, each with the place by which a message names it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..models.checkpoint import require

_SPACE = re.compile(r"\s*")
_FILE_NAME = re.compile(r"[./~].*|.*\.(jsonl?|ndjson|csv|txt)", re.IGNORECASE)


class Row(NamedTuple):
    place: str  # such as "data.jsonl, line 3"
    value: Any


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        raise ValueError(f"it has {next(n for n in names if names.count(n) > 1)!r} twice")
    return found


def _values(path: Path, text: str) -> Iterator[Row]:
    """Values that follow one another, or those of one array. `json.loads` would tell no lines."""

    def after_space(position: int) -> int:
        return _SPACE.match(text, position).end()  # type: ignore[union-attr]

    decoder, at = json.JSONDecoder(object_pairs_hook=_object), after_space(0)
    if is_array := text.startswith("[", at):
        at = after_space(at + 1)
    line, counted, number = 1, 0, 0
    while at < len(text) and not (is_array and text[at] == "]"):
        line, counted, number = line + text.count("\n", counted, at), at, number + 1
        place = f"{path}, line {line}" + f" (row {number})" * is_array
        try:
            value, at = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{place} is not valid JSON: {error}; give one object on each line, or an array of "
                "objects, in UTF-8"
            ) from None
        yield Row(place, value)
        at = after_space(at)
        if text.startswith(",", at):
            at = after_space(at + 1)
    if is_array and text[at:].strip() != "]":
        cause = "goes on after its array" if at < len(text) else "ends within its array"
        line += text.count("\n", counted, at)
        raise ValueError(f"{path} {cause}, at line {line}; give one whole array of objects")


def _of_file(path: Path) -> list[Row]:
    try:
        return [*_values(path, path.read_text(encoding="utf-8-sig"))]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line} is not UTF-8; save the file as UTF-8") from None
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}; check the path") from None


def _of_data_set(name: str, subset: str | None, split: str) -> list[Row]:
    require("datasets")
    from datasets import load_dataset

    try:
        found = load_dataset(name, subset, split=split)
    except Exception as error:  # of the hub's client, and of each kind of file
        raise ValueError(
            f"{name} is no file, and cannot be loaded as a data set ({error}); check the name, "
            "--subset and --split"
        ) from error
    return [Row(f"{name}, row {number}", value) for number, value in enumerate(found, 1)]


def read_rows(source: str, subset: str | None = None, split: str | None = None) -> list[Row]:
    """Of a file of JSON or JSON Lines, or else of a data set in a folder or on the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        rows = _of_data_set(str(path), subset, split or "train")
    elif not path.exists() and not _FILE_NAME.fullmatch(source):
        rows = _of_data_set(source, subset, split or "train")
    elif subset or split:
        raise ValueError(f"{source} is a file, and has no subsets or splits; leave those flags out")
    else:
        rows = _of_file(path)
    if not rows:
        raise ValueError(f"{source} has no rows; give it some examples")
    return rows
