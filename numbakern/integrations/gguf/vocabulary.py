"""A file's tokens, and which of them have a role."""

from typing import NamedTuple

from gguf import TokenType

from .metadata import Metadata

# transformers' name for each role, and the file's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_ROLES |= {"mask": "mask", "eot": "eot", "eom": "eom"}
# A file records one end-of-sequence token, where the original's generation config had several.
_STOPS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>")
_STOPS_WITH_CHANNELS = ("<|return|>", "<|call|>")


class Vocabulary(NamedTuple):
    tokens: list[str]
    types: list[int]
    roles: dict[str, int]  # "bos" -> its id

    def stop_ids(self) -> list[int]:
        """The end of a sequence first, then the ends of a turn."""
        marks = {self.tokens[i]: i for i, t in enumerate(self.types) if t == TokenType.CONTROL}
        # In gpt-oss, <|end|> closes only one channel, and the answer follows it.
        has_channels = all(name in marks for name in _STOPS_WITH_CHANNELS)
        names = _STOPS + (_STOPS_WITH_CHANNELS if has_channels else ("<|end|>",))
        ids = [self.roles[role] for role in ("eos", "eot", "eom") if role in self.roles]
        return list(dict.fromkeys(ids + [marks[name] for name in names if name in marks]))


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
    return Vocabulary(tokens, types, roles)
