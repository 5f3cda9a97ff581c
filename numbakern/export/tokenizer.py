"""A tokenizer as a file's keys. They are read back, and must give the same ids."""

import json
import random
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType

from ..models.gguf.metadata import Metadata
from ..models.gguf.splitting import SPLITTINGS
from ..models.gguf.tokenizer import read_tokenizer
from ..models.gguf.vocabulary import TOKENIZER_ROLES, read_vocabulary
from ..models.tokenizer import Templates, Tokenizer

_PREFIX, _BYTE = "tokenizer.ggml.", re.compile(r"<0x[0-9A-F]{2}>")
# What the known pre-tokenizers and normalisers treat differently.
_PIECES = (
    *" \t\r\n/.,!?$+<=^~|`(_-'aZ17",
    *"\xb2\xa0\xe9\u0301\u0663\u0928\u094d\u2026\u3002\u3053\u4f60\uc548",
    *("  ", "\n\n", "'s", "'LL", "'re", " the", "Hello", "HTTP", "123", "4567", "\U0001f642"),
)
PROBE = "Hello, " + "".join(random.Random(0).choices(_PIECES, k=4000))
# Others of these names cut alike, but have llama.cpp drop spaces before signs as it decodes.
_PREFERRED = ("smollm",)


def _refusal(cause: str) -> ValueError:
    return ValueError(
        f"GGUF cannot hold this tokenizer: {cause}; use llama.cpp's convert_hf_to_gguf.py"
    )


def _steps(part: Any) -> list[dict[str, Any]]:
    """Of a normaliser or a pre-tokenizer in tokenizer.json."""
    inner = part and (part.get("normalizers") or part.get("pretokenizers"))
    return [step for each in inner for step in _steps(each)] if inner else [part] * bool(part)


def _splitting(backend: Any) -> str:
    def words(cutter: Any) -> list[str]:
        return [word for word, _ in cutter.pre_tokenize_str(PROBE)]

    wanted = words(backend.pre_tokenizer)
    names: dict[Any, str] = {}  # the first for each way to cut
    for name in (*_PREFERRED, *SPLITTINGS):
        if SPLITTINGS[name].whole_words == backend.model.ignore_merges:
            names.setdefault(SPLITTINGS[name].cuts, name)
    for name in names.values():
        if words(SPLITTINGS[name].pre_tokenizer()) == wanted:
            return name
    raise _refusal("it cuts text into words in a way that has no known name")


def _scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """SentencePiece makes the piece with the best score first, as BPE does the earliest merge."""
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(map("".join, merges)))}
    return [-float(ranks.get(token, len(ranks))) for token in tokens]


def _algorithm(backend: Any, tokens: list[str], architecture: str) -> dict[str, Any]:
    state = json.loads(backend.to_str())
    if (model := state["model"])["type"] != "BPE":
        raise _refusal(f"it is {model['type']}, not BPE")
    steps = {s["type"]: s for part in ("normalizer", "pre_tokenizer") for s in _steps(state[part])}
    keys: dict[str, Any] = {"normalizer.nfc": "NFC" in steps}
    merges = [" ".join(merge) for merge in model["merges"]]
    if "ByteLevel" in steps:
        return keys | {"model": "gpt2", "pre": _splitting(backend), "merges": merges}
    if not model["byte_fallback"]:
        raise _refusal("it has no tokens for bytes")
    scheme = steps.get("Metaspace", {}).get("prepend_scheme", "never")
    keys["add_space_prefix"] = "Prepend" in steps or scheme != "never"
    if scheme != "never":
        keys["metaspace.prepend_scheme"] = scheme
    if architecture == "gemma4":
        return keys | {"model": "gemma4", "merges": merges}
    return keys | {"model": "llama", "pre": "default", "scores": _scores(tokens, model["merges"])}


def _tokens(tokenizer: Tokenizer, size: int) -> tuple[list[str], list[int]]:
    """One for each row of the embedding, which may have more or fewer than the tokenizer."""
    backend, tokens, types = tokenizer.backend, [], []
    has_bytes = getattr(backend.model, "byte_fallback", False)
    for number in range(size):
        token, kind = backend.id_to_token(number), TokenType.NORMAL
        if token is None:
            token, kind = f"[PAD{number}]", TokenType.UNUSED
        elif has_bytes and token == (backend.model.unk_token or tokenizer.roles.get("unk_token")):
            kind = TokenType.UNKNOWN
        elif added := tokenizer.added.get(number):
            kind = TokenType.CONTROL if added.special else TokenType.USER_DEFINED
        elif has_bytes and _BYTE.fullmatch(token):
            kind = TokenType.BYTE
        tokens.append(token)
        types.append(int(kind))
    return tokens, types


def _roles(tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for role, name in TOKENIZER_ROLES.items():
        token = tokenizer.roles.get(f"{role}_token")
        if token and (number := tokenizer.backend.token_to_id(token)) in range(size):
            keys[f"{name}_token_id"] = number
    framed = tokenizer.backend.encode("x")
    for role, end in (("bos", 0), ("eos", -1)):
        keys[f"add_{role}_token"] = is_added = bool(framed.special_tokens_mask[end])
        if is_added:
            keys.setdefault(f"{role}_token_id", framed.ids[end])
    return keys


def _templates(templates: Templates) -> dict[str, Any]:
    key = "tokenizer.chat_template"
    named = {"default": templates} if isinstance(templates, str) else templates or {}
    others = {re.sub(r"\W", "_", name): text for name, text in named.items() if name != "default"}
    keys: dict[str, Any] = {f"{key}.{name}": text for name, text in others.items()}
    keys |= {f"{key}s": [*others]} if others else {}
    return keys | ({key: named["default"]} if "default" in named else {})


def _with_ends(keys: dict[str, Any], ends: Collection[int], path: Path) -> dict[str, Any]:
    """A file has room for three. llama.cpp knows most others by their spelling."""
    free = [k for role in ("eos", "eot", "eom") if (k := f"{_PREFIX}{role}_token_id") not in keys]
    known = read_vocabulary(Metadata(path, keys))
    missing = [end for end in ends if end not in known.stops and end < len(known.tokens)]
    if lost := missing[len(free) :]:
        warnings.warn(
            f"GGUF has no room for the end tokens {lost}; pass them as stops", stacklevel=1
        )
    return keys | dict(zip(free, missing, strict=False))


def _check(tokenizer: Tokenizer, metadata: Metadata) -> None:
    again = read_tokenizer(metadata, vocabulary := read_vocabulary(metadata))
    if again.encode(PROBE) != tokenizer.encode(PROBE):
        raise _refusal("it would give other ids for ordinary text")
    added = [token.content for i, token in tokenizer.added.items() if i < len(vocabulary.tokens)]
    text = "".join(f"a {token} b{token}\n" for token in added)
    if again.encode(text) != tokenizer.encode(text):
        warnings.warn(
            "GGUF cannot say how this tokenizer treats the white space around its special tokens, "
            "so a prompt may get other ids there",
            stacklevel=1,
        )


def ends_of(generation: Mapping[str, Any]) -> list[int]:
    """The tokens at which a generation config has the model stop."""
    ends = generation.get("eos_token_id")
    return [ends] if isinstance(ends, int) else [*(ends or ())]


def tokenizer_keys(
    tokenizer: Tokenizer, size: int, ends: Collection[int], architecture: str, path: Path
) -> dict[str, Any]:
    """`size` is the embedding's, `ends` stop an answer, and `path` is the source, for messages."""
    tokens, types = _tokens(tokenizer, size)
    own = _algorithm(tokenizer.backend, tokens, architecture)
    own |= {"tokens": tokens, "token_type": types} | _roles(tokenizer, size)
    keys = {_PREFIX + key: value for key, value in own.items()} | _templates(tokenizer.templates)
    keys = _with_ends(keys, ends, path)
    _check(tokenizer, Metadata(path, keys | {"general.architecture": architecture}))
    return keys
