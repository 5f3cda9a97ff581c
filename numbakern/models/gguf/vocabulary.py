"""A file's tokens, and which of them have a role."""

from typing import NamedTuple

from gguf import TokenType

from .metadata import Metadata
from .stopping import STOP_ROLES, STOP_SPELLINGS, find_stops

# transformers' name for each role that its tokenizers know, and the file's.
TOKENIZER_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
TOKENIZER_ROLES |= {"sep": "seperator", "mask": "mask"}
_ROLES = {role: role for role in STOP_ROLES} | TOKENIZER_ROLES
_SENTENCEPIECE_EOS = 2


class Vocabulary(NamedTuple):
    tokens: list[str]
    ids: dict[str, int]
    types: list[int]
    roles: dict[str, int]  # "bos" -> its id
    stops: list[int]  # the ids that end a generation


def _with_control_stops(tokens: list[str], types: list[int], stops: list[int]) -> list[int]:
    """Converters have given stop tokens other types, which would show them in an answer.

    Qwen's </s> is an ordinary piece, so a prompt that spells it must still be cut as text.
    """
    types = list(types)
    for i in stops:
        stays = types[i] == TokenType.UNKNOWN or (tokens[i], types[i]) == ("</s>", TokenType.NORMAL)
        if tokens[i] in STOP_SPELLINGS and not stays:
            types[i] = TokenType.CONTROL
    return types


def read_vocabulary(metadata: Metadata) -> Vocabulary:
    keys = metadata.under("tokenizer.ggml")
    if not (tokens := keys.array("tokens", str)):
        raise keys.invalid("tokens", "a list with tokens in it")
    types = keys.array("token_type", int, len(tokens))
    if not set(types) <= set(TokenType):
        raise keys.invalid("token_type", f"from {min(TokenType):d} to {max(TokenType):d}")
    roles = {
        role: keys.count(key, least=0, most=len(tokens) - 1)
        for role, name in _ROLES.items()
        if keys.get(key := f"{name}_token_id", -1) not in (-1, 2**32 - 1)  # both mean none
    }
    if keys.get("model", None) == "llama" and len(tokens) > _SENTENCEPIECE_EOS:
        roles.setdefault("eos", _SENTENCEPIECE_EOS)
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    stops = find_stops(tokens, ids, roles)
    return Vocabulary(tokens, ids, _with_control_stops(tokens, types, stops), roles, stops)
