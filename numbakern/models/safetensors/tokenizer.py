"""A folder's tokenizer.json, with the roles and chat templates beside it."""

from pathlib import Path
from typing import Any

import tokenizers

from ..tensors import Unsupported
from ..tokenizer import Templates, Tokenizer
from .files import read_json

_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _templates(folder: Path, config: dict[str, Any]) -> Templates:
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (usual := folder / "chat_template.jinja").is_file():
        files["default"] = usual
    if files:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in files.items()}
    found = config.get("chat_template")
    return {each["name"]: each["template"] for each in found} if isinstance(found, list) else found


def read_tokenizer(folder: Path) -> Tokenizer:
    if not (path := folder / "tokenizer.json").is_file():
        raise Unsupported("the folder has no tokenizer.json")
    try:
        backend = tokenizers.Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
    except Exception as error:  # it has no narrower class
        raise ValueError(f"cannot read {path}: {error}; fetch or save it again") from None
    backend.no_truncation()
    backend.no_padding()
    config = _optional(folder / "special_tokens_map.json") | _optional(
        folder / "tokenizer_config.json"
    )
    roles = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }
    listed = sorted(config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    backend.add_tokens(
        [
            tokenizers.AddedToken(token["content"], **{k: token[k] for k in _FLAGS if k in token})
            for _, token in listed
        ]
    )
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    known = [name for name in roles.values() if backend.token_to_id(name) is not None]
    backend.add_special_tokens([name for name in known if name not in added])
    return Tokenizer(backend, roles, _templates(folder, config))
