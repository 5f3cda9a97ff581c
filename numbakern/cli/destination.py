"""Which folders `quantize` may replace: those that hold nothing but what it wrote."""

import json
import re
from pathlib import Path
from typing import Any

MANIFEST = "numbakern_files.json"
# What a checkpoint without a manifest consists of.
_USUAL = re.compile(
    r"(config|generation_config|model\.safetensors\.index)\.json"
    r"|model(-\d{5}-of-\d{5})?\.safetensors"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe)\.model"
    r"|chat_template\.jinja|additional_chat_templates(/[^/]+\.jinja)?"
)


def _names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def _field(file: Path, *keys: str) -> Any:
    """A value in a JSON file, or None if the file is anything else."""
    try:
        value = json.loads(file.read_bytes())
        for key in keys:
            value = value[key]
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return value


def write_manifest(folder: Path) -> None:
    files = {"files": [*_names(folder), MANIFEST]}
    (folder / MANIFEST).write_text(json.dumps(files, indent=2) + "\n")


def holds(folder: Path, source: Path) -> bool:
    """Whether `source`, or a file that it links to, lies in `folder`."""
    paths = [source, *filter(Path.is_file, source.glob("*"))]
    real = [path.resolve() for path in paths if path.exists()]
    return any(place.samefile(folder) for path in real for place in (path, *path.parents))


def check(out: Path, source: Path, overwrite: bool) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not overwrite:
        raise FileExistsError(f"{out} exists; choose another folder, or pass --overwrite")
    if holds(out, source):
        raise ValueError(f"{out} holds the source model itself; choose another folder")
    if _field(out / "config.json", "quantization_config", "quant_method") != "numbakern":
        raise FileExistsError(
            f"{out} does not hold a model that numbakern saved, so --overwrite will not remove "
            "it; choose another folder"
        )
    listed = _field(out / MANIFEST, "files")
    foreign = [
        name
        for name in _names(out)
        if (out / name).is_symlink()
        or not (name in listed if isinstance(listed, list) else _USUAL.fullmatch(name))
    ]
    if foreign:
        raise FileExistsError(
            f"{out} also holds {', '.join(foreign[:3])}{' and more' * (len(foreign) > 3)}, which "
            "numbakern did not write and will not remove; move that away, or choose another folder"
        )
