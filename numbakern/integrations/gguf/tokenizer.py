"""A transformers tokenizer from a file's vocabulary: byte-level BPE, or SentencePiece's BPE."""

import os
import re
from collections import Counter
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..saved_tokenizer import AS_SAVED
from .container import open_container
from .errors import damaged
from .metadata import Metadata
from .splitting import Splitting, read_splitting
from .vocabulary import TOKENIZER_ROLES, Vocabulary, read_vocabulary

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
    """Only text here: transformers renders it, in its sandbox."""
    key = "tokenizer.chat_template"
    others, templates = metadata.under(key), {}
    for name in others.unread():
        if not re.fullmatch(r"\w+", name):  # `save_pretrained` makes a file name of it
            raise damaged(metadata.path, f"{name!r} is no name for a chat template")
        templates[name] = others.text(name)
    if key not in metadata:
        return templates or None
    return {"default": metadata.text(key), **templates} if templates else metadata.text(key)


def _ends(keys: Metadata, vocabulary: Vocabulary, adds_bos: bool) -> dict[str, bool]:
    ends = {}
    for role, default in (("bos", adds_bos and "bos" in vocabulary.roles), ("eos", False)):
        key = f"add_{role}_token"
        ends[key] = keys.flag(key, default)
        if ends[key] and role not in vocabulary.roles:
            raise keys.invalid(key, f"false without a {role}_token_id")
    return ends


def read_tokenizer(path: str | os.PathLike[str]) -> PreTrainedTokenizerFast:
    """The tokenizer of a GGUF file, with its special tokens and chat templates.

    Raises `GGUFError` for a damaged file, and for a kind of tokenizer or a pre-tokenizer that is
    not known: a guess would give other ids than the model was trained on.
    """
    metadata = open_container(path).metadata
    keys = metadata.under("tokenizer.ggml")
    if (kind := keys.text("model")) not in _KINDS:
        raise keys.refusal("model", f"and the known tokenizers are {', '.join(_KINDS)}")
    vocabulary = read_vocabulary(metadata)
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
    context = f"{metadata.text('general.architecture')}.context_length"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=_chat_template(metadata),
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=metadata.count(context, most=2**32) if context in metadata else None,
        **named,
        **_ends(keys, vocabulary, adds_bos),
        **AS_SAVED,
    )
