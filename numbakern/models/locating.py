"""Which file or folder a source names, fetched from the hub if it is a GGUF file there."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

_PART = re.compile(r"(.*)-(\d{5})(-of-\d{5}\.gguf)", re.IGNORECASE)
_WEIGHTS = (".safetensors", ".bin")
_NEVER_GGUF = (".safetensors", ".json")
_MAGIC = b"GGUF"
SETTINGS = ("*config.json", "model.safetensors.index.json")
_ALL = (*SETTINGS, "model*.safetensors", "tokenizer.json", "special_tokens_map.json", "*.jinja")


def _has_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def _starts_as_gguf(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def _is_gguf(path: Path) -> bool:
    """Ollama and the hub's cache name a file by its hash. The name still tells a damaged one."""
    return path.is_file() and (_has_gguf_name(path.name) or _starts_as_gguf(path))


def _first_part(name: str) -> str:
    return _PART.sub(r"\1-00001\3", name)


def _chosen(
    source: str, names: list[str], file: str | None, is_gguf: Callable[[str], bool]
) -> str | None:
    """The GGUF file to run, or None for a model in transformers' layout."""
    # Beside a .gguf file, one with another name is a backup or an unfinished download.
    found = [*filter(_has_gguf_name, names)] or [*filter(is_gguf, names)]
    choices = sorted({_first_part(name) for name in found})
    listing = f"pass one of these as file (--file): {', '.join(choices)}"
    if file is not None:
        if file not in names or not is_gguf(file):
            remedy = listing if choices else "it has none, so leave file out"
            raise FileNotFoundError(f"{source} has no GGUF file {file!r}; {remedy}")
        return file
    if not choices or ("config.json" in names and any(name.endswith(_WEIGHTS) for name in names)):
        return None
    if len(choices) > 1:
        raise ValueError(f"{source} has several GGUF files; {listing}")
    return choices[0]


def _names_in(folder: Path) -> list[str]:
    """Repositories keep the parts of a large model one level down."""
    paths = [*folder.glob("*"), *folder.glob("*/*.[gG][gG][uU][fF]")]
    return [path.relative_to(folder).as_posix() for path in paths]


def _names_on_hub(name: str, hub: dict[str, Any]) -> list[str] | None:
    """With no answer from the hub, those in its cache, and None if that has none."""
    import huggingface_hub

    if not hub.get("local_files_only"):
        with suppress(Exception):  # of its HTTP client too; fetching will report the cause
            access = {key: hub[key] for key in ("revision", "token") if key in hub}
            return huggingface_hub.list_repo_files(name, **access)
    place = {key: hub[key] for key in ("revision", "cache_dir") if key in hub}
    with suppress(OSError):
        folder = huggingface_hub.snapshot_download(name, local_files_only=True, **place)
        return _names_in(Path(folder))
    return None


def _fetched(name: str, file: str | None, hub: dict[str, Any]) -> str:
    import huggingface_hub

    def may_be_gguf(other: str) -> bool:
        """Nothing is fetched only to look at it, so another name must be asked for."""
        return _has_gguf_name(other) or (other == file and not other.endswith(_NEVER_GGUF))

    if (names := _names_on_hub(name, hub)) is None:
        names = [file] if file else []
    if (first := _chosen(name, names, file, may_be_gguf)) is None:
        return name
    parts = sorted({first, *(other for other in names if _first_part(other) == first)})
    return {part: huggingface_hub.hf_hub_download(name, part, **hub) for part in parts}[first]


def locate(source: str | os.PathLike[str], file: str | None, hub: dict[str, Any]) -> str:
    """The path of a GGUF file, or else a folder or hub name for transformers."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"source is a {type(source).__name__}; give a path or a hub name")
    name = os.path.expanduser(source)
    if (path := Path(name)).is_dir():
        file = _chosen(name, _names_in(path), file, lambda other: _is_gguf(path / other))
        return str(path / file) if file else name
    if path.exists():
        if not _is_gguf(path):
            raise ValueError(f"{name} is no .gguf file; give one, or a model's folder or hub name")
        if file is not None:
            raise ValueError(f"{name} is a file itself; leave out file (--file)")
        return name
    is_path = not isinstance(source, str) or name.startswith((".", "/")) or name.count("/") > 1
    if is_path or (_has_gguf_name(name) and file is None):
        raise FileNotFoundError(
            f"{name} is not a .gguf file or a folder with a config.json; give one, or a hub name"
        )
    if ":" in name:  # as llama.cpp and Ollama name a type
        repository = name.partition(":")[0]
        raise FileNotFoundError(
            f"{name} is neither a path nor a hub name; for a GGUF file on the hub, give "
            f"{repository} alone, and the file's name as file (--file)"
        )
    return _fetched(name, file, hub)


def folder_of(name: str, hub: dict[str, Any], patterns: Sequence[str] = _ALL) -> Path:
    """For a folder or a hub name, of which the files that match `patterns` are fetched."""
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(name, allow_patterns=[*patterns], **hub))
