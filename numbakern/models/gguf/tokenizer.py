"""A tokenizer from a file's vocabulary: byte-level BPE, or SentencePiece's BPE."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import partial
from itertools import compress
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

from .. import tokenizer
from .deferred import Deferred
from .errors import damaged
from .merges import ByScore, Listed
from .metadata import Metadata
from .splitting import Splitting, read_splitting
from .vocabulary import TOKENIZER_ROLES, Vocabulary

Ids = dict[str, int]
Pairs = list[tuple[str, str]]

_KINDS = ("gpt2", "llama", "gemma4")
_SPACE = "\u2581"  # SentencePiece's
_BYTES = {f"<0x{byte:02X}>" for byte in range(256)}  # how it spells a character that it lacks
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


def _used(keys: Metadata, vocabulary: Vocabulary) -> Vocabulary:
    """Without the fillers that the converter appends, to match a padded embedding."""
    tokens, types = vocabulary.tokens, vocabulary.types
    if len(vocabulary.ids) != len(tokens):
        [(token, count)] = Counter(tokens).most_common(1)
        raise damaged(keys.path, f"the token {token!r:.80} appears {count} times")
    last = next((i for i in reversed(range(len(types))) if types[i] != TokenType.UNUSED), 0)
    if (count := max([last, *vocabulary.roles.values()]) + 1) == len(tokens):
        return vocabulary
    ids = vocabulary.ids.copy()
    for filler in tokens[count:]:
        del ids[filler]
    return vocabulary._replace(tokens=tokens[:count], ids=ids)


def _added_types(vocabulary: Vocabulary) -> dict[str, int]:
    """The tokens that are looked for before the text is cut into words."""
    is_added = map(set(map(int, _ADDED)).__contains__, vocabulary.types)
    return {t: vocabulary.types[vocabulary.ids[t]] for t in compress(vocabulary.tokens, is_added)}


def _byte_decoder(added: Iterable[str]) -> decoders.Decoder:
    """An added token is plain text, even one like DeepSeek's "ü", which also spells a byte."""
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    steps = [
        decoders.Replace(Regex(rf"\A{re.escape(token)}\z"), to_bytes.pre_tokenize_str(token)[0][0])
        for token in added
        if not token.isascii() and set(token) <= alphabet
    ]
    return decoders.Sequence([*steps, decoders.ByteLevel()]) if steps else decoders.ByteLevel()


def _byte_level(
    splitting: Splitting, keys: Metadata, added: Iterable[str], ids: Ids, pairs: Pairs
) -> Tokenizer:
    backend = Tokenizer(models.BPE(ids, pairs, ignore_merges=splitting.whole_words))
    if keys.flag("normalizer.nfc", splitting.nfc):
        backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = splitting.pre_tokenizer()
    backend.decoder = _byte_decoder(added)
    return backend


def _sentencepiece(
    keys: Metadata, unknown: str | None, is_gemma: bool, ids: Ids, pairs: Pairs
) -> Tokenizer:
    backend = Tokenizer(
        models.BPE(ids, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True)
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


def _ends(
    keys: Metadata, vocabulary: Vocabulary, adds_bos: bool, is_gemma: bool
) -> TemplateProcessing:
    """What is put around a text."""
    ends: dict[str, list[dict[str, Any]]] = {}
    for role, default in (("bos", adds_bos and "bos" in vocabulary.roles), ("eos", False)):
        # Early files of Gemma 4 say that it needs no beginning. llama.cpp overrules them too.
        is_added = keys.flag(key := f"add_{role}_token", default) or (is_gemma and default)
        if is_added and role not in vocabulary.roles:
            raise keys.invalid(key, f"false without a {role}_token_id")
        ids = [vocabulary.roles[role]] if is_added else []
        ends[role] = [{"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]} for i in ids]

    def around(text: str, number: int) -> list[str]:
        parts = ["bos"] * len(ends["bos"]) + [text] + ["eos"] * len(ends["eos"])
        return [f"{part}:{number}" for part in parts]

    first = around("$A", 0)
    return TemplateProcessing(first, first + around("$B", 1), ends["bos"] + ends["eos"])


def _added(metadata: Metadata, types: dict[str, int]) -> list[AddedToken]:
    """Phi-3's marks swallow the white space after them, which no key of its file says."""
    name = metadata.text("general.name", "").lower()
    is_phi3 = metadata.text("tokenizer.ggml.model") == "llama" and (
        metadata.text("general.architecture") == "phi3" or "phi3" in name or "phi-3" in name
    )
    return [
        AddedToken(
            token,
            special=kind in _SPECIAL,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, kind in types.items()
    ]


def read_tokenizer(metadata: Metadata, vocabulary: Vocabulary) -> tokenizer.Tokenizer:
    """The tokenizer of a GGUF file, with its special tokens and chat templates.

    Raises `GGUFError` for a damaged file, and for a kind of tokenizer or a pre-tokenizer that is
    not known: a guess would give other ids than the model was trained on.
    """
    keys = metadata.under("tokenizer.ggml")
    if (kind := keys.text("model")) not in _KINDS:
        raise keys.refusal("model", f"and the known tokenizers are {', '.join(_KINDS)}")
    vocabulary = _used(keys, vocabulary)
    tokens, types = vocabulary.tokens, _added_types(vocabulary)
    # A role that is saved as None does not get the default of the class that reopens it.
    named = {
        f"{role}_token": tokens[vocabulary.roles[role]] if role in vocabulary.roles else None
        for role in TOKENIZER_ROLES
    }
    others = [name for name in named.values() if name and name not in types]
    is_gemma = kind == "gemma4" or (kind == "gpt2" and keys.get("pre", None) == "gemma4")
    if kind == "gpt2" and not is_gemma:
        splitting = read_splitting(metadata)
        bare = partial(_byte_level, splitting, keys, types)
    else:
        unknown = next((t for t in types if types[t] == TokenType.UNKNOWN), named["unk_token"])
        splitting = Splitting(cuts=(), adds_bos=True)
        bare = partial(_sentencepiece, keys, unknown, is_gemma)
    merges = (ByScore if kind == "llama" else Listed)(keys, vocabulary)

    def build(known: Iterable[str], pairs: Pairs) -> Tokenizer:
        built = bare({token: vocabulary.ids[token] for token in known}, pairs)
        built.add_tokens(_added(metadata, types))
        built.add_special_tokens(others)
        built.post_processor = _ends(keys, vocabulary, splitting.adds_bos, is_gemma)
        return built

    symbols = [token for token in tokens if len(token) == 1]
    symbols += [*(_BYTES & vocabulary.ids.keys()), *types, *others]
    backend = Deferred(build, vocabulary, symbols, merges, splitting.whole_words)
    keys.insist(_PLAIN_TEXT)
    return tokenizer.Tokenizer(backend, named, _chat_template(metadata))
