"""A tokenizer from a file's vocabulary: byte-level BPE, or SentencePiece's BPE."""

import re
from collections import Counter
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from .. import tokenizer
from .errors import damaged
from .metadata import Metadata
from .splitting import Splitting, read_splitting
from .vocabulary import TOKENIZER_ROLES, Vocabulary

_KINDS = ("gpt2", "llama", "gemma4")
_SPACE = "\u2581"  # SentencePiece's
_LONGEST_PIECE = 512  # finding a piece's merges is quadratic; real ones have 16 or so characters
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_ADDED = (*_SPECIAL, TokenType.USER_DEFINED)
_PLAIN_TEXT = {
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
    "remove_extra_whitespaces": False,
    "precompiled_charsmap": [],
    "add_space_prefix": False,
    "metaspace.prepend_scheme": "never",
}


def _ids(keys: Metadata, vocabulary: Vocabulary) -> dict[str, int]:
    """Without the fillers that the converter appends, to match a padded embedding."""
    used = [i for i, kind in enumerate(vocabulary.types) if kind != TokenType.UNUSED]
    tokens = vocabulary.tokens[: max([0, *used, *vocabulary.roles.values()]) + 1]
    ids = {token: i for i, token in enumerate(tokens)}
    if len(ids) != len(tokens):
        [(token, count)] = Counter(tokens).most_common(1)
        raise damaged(keys.path, f"the token {token!r:.80} appears {count} times")
    return ids


def _merges(keys: Metadata, ids: dict[str, int]) -> list[tuple[str, str]]:
    merges = []
    for merge in keys.array("merges", str):
        left, _, right = merge.partition(" ")
        if left not in ids or right not in ids or left + right not in ids:
            raise damaged(keys.path, f"the merge {merge!r:.80} is not among its tokens")
        merges.append((left, right))
    return merges


def _byte_decoder(vocabulary: Vocabulary) -> decoders.Decoder:
    """An added token is plain text, even one like DeepSeek's "ü", which also spells a byte."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = [
        decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), to_bytes.pre_tokenize_str(token)[0][0])
        for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
        if kind in _ADDED and not token.isascii() and set(token) <= alphabet
    ]
    return decoders.Sequence([*steps, decoders.ByteLevel()]) if steps else decoders.ByteLevel()


def _byte_level(
    splitting: Splitting, keys: Metadata, vocabulary: Vocabulary, ids: dict[str, int]
) -> Tokenizer:
    backend = Tokenizer(models.BPE(ids, _merges(keys, ids), ignore_merges=splitting.whole_words))
    if keys.flag("normalizer.nfc", splitting.nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = splitting.pre_tokenizer()
    backend.decoder = _byte_decoder(vocabulary)
    return backend


def _merges_by_score(keys: Metadata, vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best piece, the leftmost in a tie."""
    scores = keys.array("scores", float, len(vocabulary.tokens))
    pieces = {
        token: score
        for token, score, kind in zip(vocabulary.tokens, scores, vocabulary.types, strict=True)
        if kind == TokenType.NORMAL
    }
    if max(map(len, pieces), default=0) > _LONGEST_PIECE:
        raise keys.invalid("tokens", f"pieces of at most {_LONGEST_PIECE} characters")
    if len(set(pieces.values())) == 1:  # converted without the scores, but in their order
        pieces = {piece: -rank for rank, piece in enumerate(pieces)}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    # Runs of spaces tie. Preferring a long left side makes them grow from the left.
    return sorted(merges, key=lambda pair: (-pieces["".join(pair)], -len(pair[0]), -len(pair[1])))


def _sentencepiece(keys: Metadata, vocabulary: Vocabulary, ids: dict[str, int]) -> Tokenizer:
    unknown = next((t for t, i in ids.items() if vocabulary.types[i] == TokenType.UNKNOWN), None)
    if unknown is None and "unk" in vocabulary.roles:
        unknown = vocabulary.tokens[vocabulary.roles["unk"]]
    is_gemma = keys.text("model") == "gemma4"  # which lists its merges
    merges = _merges(keys, ids) if is_gemma else _merges_by_score(keys, vocabulary)
    backend = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    steps: list[Any] = [normalizers.NFC()] if keys.flag("normalizer.nfc", False) else []
    has_prefix = keys.flag("add_space_prefix", not is_gemma)
    if (key := "metaspace.prepend_scheme") in keys:
        if (scheme := keys.text(key)) not in ("first", "always", "never"):
            raise keys.refusal(key)
        scheme = scheme if has_prefix else "never"
        has_prefix = scheme != "never"
        backend.pre_tokenizer = pre_tokenizers.Metaspace(_SPACE, scheme, split=False)
    else:  # as SentencePiece itself: a space before each stretch of text between special tokens
        steps += [normalizers.Prepend(_SPACE)] * has_prefix + [normalizers.Replace(" ", _SPACE)]
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    joining = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*joining, decoders.Strip(" ", left=int(has_prefix))])
    return backend


def _chat_template(metadata: Metadata) -> str | dict[str, str] | None:
    key = "tokenizer.chat_template"
    others, templates = metadata.under(key), {}
    for name in others.unread():
        if not re.fullmatch(r"\w+", name):  # `save_pretrained` makes a file name of it
            raise damaged(metadata.path, f"{name!r} is no name for a chat template")
        templates[name] = others.text(name)
    if key not in metadata:
        return templates or None
    return {"default": metadata.text(key), **templates} if templates else metadata.text(key)


def _ends(keys: Metadata, vocabulary: Vocabulary, adds_bos: bool) -> TemplateProcessing:
    """What is put around a text."""
    ends: dict[str, list[dict[str, Any]]] = {}
    for role, default in (("bos", adds_bos and "bos" in vocabulary.roles), ("eos", False)):
        is_added = keys.flag(key := f"add_{role}_token", default)
        if is_added and role not in vocabulary.roles:
            raise keys.invalid(key, f"false without a {role}_token_id")
        ids = [vocabulary.roles[role]] if is_added else []
        ends[role] = [{"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]} for i in ids]

    def around(text: str, number: int) -> list[str]:
        parts = ["bos"] * len(ends["bos"]) + [text] + ["eos"] * len(ends["eos"])
        return [f"{part}:{number}" for part in parts]

    first = around("$A", 0)
    return TemplateProcessing(first, first + around("$B", 1), ends["bos"] + ends["eos"])


def read_tokenizer(metadata: Metadata, vocabulary: Vocabulary) -> tokenizer.Tokenizer:
    """The tokenizer of a GGUF file, with its special tokens and chat templates.

    Raises `GGUFError` for a damaged file, and for a kind of tokenizer or a pre-tokenizer that is
    not known: a guess would give other ids than the model was trained on.
    """
    keys = metadata.under("tokenizer.ggml")
    if (kind := keys.text("model")) not in _KINDS:
        raise keys.refusal("model", f"and the known tokenizers are {', '.join(_KINDS)}")
    ids = _ids(keys, vocabulary)
    if kind == "gpt2":
        splitting = read_splitting(metadata)
        backend, adds_bos = _byte_level(splitting, keys, vocabulary, ids), splitting.adds_bos
    else:
        backend, adds_bos = _sentencepiece(keys, vocabulary, ids), True
    keys.insist(_PLAIN_TEXT)
    backend.add_tokens(
        [
            AddedToken(token, special=vocabulary.types[i] in _SPECIAL, normalized=False)
            for token, i in ids.items()
            if vocabulary.types[i] in _ADDED
        ]
    )
    # A role that is saved as None does not get the default of the class that reopens it.
    named = {
        f"{role}_token": vocabulary.tokens[vocabulary.roles[role]]
        if role in vocabulary.roles
        else None
        for role in TOKENIZER_ROLES
    }
    added = {token for token, i in ids.items() if vocabulary.types[i] in _ADDED}
    backend.add_special_tokens([name for name in named.values() if name and name not in added])
    backend.post_processor = _ends(keys, vocabulary, adds_bos)
    return tokenizer.Tokenizer(backend, named, _chat_template(metadata))
