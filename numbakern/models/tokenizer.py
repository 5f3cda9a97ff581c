"""Text to tokens and back, and a conversation through its chat template."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

Message = Mapping[str, Any]
Templates = str | dict[str, str] | None

_LONG_TEXT = 100_000  # characters, which take some 50 ms to encode
# DeepSeek's roles, for one, are not flagged as special. llama.cpp goes by this look too.
_LOOKS_SPECIAL = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# A byte-level vocabulary writes a printable byte as itself, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + i): byte for i, byte in enumerate(b for b in range(256) if b not in _PRINTABLE)
}


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    return (
        [_each_text(item, change) for item in value] if isinstance(value, list | tuple) else value
    )


def check_unicode(text: str) -> None:
    """Python keeps bytes that it could not decode as surrogates, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeError:
        raise ValueError("the text is not Unicode; give it in UTF-8") from None


def _encode(backend: Any, text: str, add_special_tokens: bool) -> list[int]:
    check_unicode(text)
    if len(text) > _LONG_TEXT:  # only a batch lets other threads run meanwhile
        return backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
    return backend.encode(text, add_special_tokens=add_special_tokens).ids


class Tokenizer:
    """`roles` has the spellings of "bos_token" and its like, which templates use."""

    def __init__(self, backend: Any, roles: Mapping[str, Any], templates: Templates) -> None:
        self.backend, self.roles, self.templates = backend, dict(roles), templates
        self._mark = secrets.token_hex(8)  # breaks up a special token's spelling

    @cached_property
    def added(self) -> dict[int, Any]:
        """The `AddedToken`s, by their ids."""
        return self.backend.get_added_tokens_decoder()

    @cached_property
    def specials(self) -> dict[int, str]:
        """The spellings of the tokens that are no text, by their ids."""
        return {number: token.content for number, token in self.added.items() if token.special}

    def prepare(self) -> None:
        """Build now what a GGUF file's backend would put off until it has seen much text."""
        getattr(self.backend, "whole", None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A special token's spelling is that token."""
        return _encode(self.backend, text, add_special_tokens)

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(tokens, skip_special_tokens)

    def piece(self, token: int) -> str | None:
        """As the vocabulary lists it."""
        return self.backend.id_to_token(token)

    def spell(self, token: int, before: Sequence[int] = ()) -> bytes:
        """What it adds in the middle of a text, which may be only part of a character."""
        piece = "" if token in self.added else self.piece(token) or ""
        if piece and self._is_byte_level and _BYTES.keys() >= set(piece):
            return bytes(_BYTES[character] for character in piece)
        context = [*self._lead, *before]  # at a text's start, a tokenizer may drop a space
        text = self.decode([*context, token], False)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece) and not text.endswith(piece):
            return bytes.fromhex(piece[3:5])
        if re.fullmatch("[\x80-\xff]", piece) and piece not in self.decode([token], False):
            return piece.encode("latin-1")  # ByT5's way to list a byte
        return text[len(self.decode(context, False)) :].encode()

    @cached_property
    def _lead(self) -> list[int]:
        return self.encode("a", add_special_tokens=False)

    @cached_property
    def _is_byte_level(self) -> bool:
        tokens = self.encode("a a", add_special_tokens=False)
        return any("\u0120" in (self.piece(token) or "") for token in tokens)

    def template(self, has_tools: bool = False) -> str:
        if not self.templates:
            raise ValueError(
                "this model has no chat template; use its instruct version, or generate"
            )
        if isinstance(self.templates, str):
            return self.templates
        name = "tool_use" if has_tools and "tool_use" in self.templates else "default"
        if name not in self.templates:
            raise ValueError(f"this model has no default chat template, only {[*self.templates]}")
        return self.templates[name]

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """The template's text. By default it ends by asking for an answer."""
        from .rendering import rendered

        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        roles = {role: spelling for role, spelling in self.roles.items() if spelling is not None}
        source = self.template(bool(variables.get("tools")))
        try:
            return rendered(source, roles | usual | variables | {"messages": messages})
        except ValueError as error:
            reason = str(error).replace(self._mark, "")
            raise ValueError(
                f"the model's chat template refuses these messages: {reason}"
            ) from None

    def escape(self, value: Any) -> Any:
        """A copy of a text, or of lists and dicts of texts, that spells no special token."""
        return _each_text(
            value, lambda text: self._spellings.sub(lambda found: found[0] + self._mark, text)
        )

    def encode_escaped(self, text: str) -> list[int]:
        """What `escape` has been over stays text. Only the rest has special tokens."""
        if self._mark not in text:
            return self.encode(text, add_special_tokens=False)
        return self._encode_marked(text)

    def _encode_marked(self, text: str) -> list[int]:
        return _encode(self._unmarking, text, add_special_tokens=False)

    @cached_property
    def _guarded(self) -> set[str]:
        spellings = (token.content for token in self.added.values())
        return {*self.specials.values(), *filter(_LOOKS_SPECIAL.fullmatch, spellings)}

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        """Matches the first character of each special token."""
        rests: dict[str, list[str]] = {}
        for spelling in (spelling for spelling in self._guarded if len(spelling) > 1):
            rests.setdefault(re.escape(spelling[0]), []).append(re.escape(spelling[1:]))
        return re.compile("|".join(f"{k}(?={'|'.join(v)})" for k, v in rests.items()) or "(?!)")

    @cached_property
    def _unmarking(self) -> Any:
        """A copy that takes the marks out again, after it has looked for special tokens."""
        state = json.loads(self.backend.to_str())
        for token in state["added_tokens"]:
            token["normalized"] &= token["content"] not in self._guarded
        removal = {"type": "Replace", "pattern": {"String": self._mark}, "content": ""}
        steps = [removal, *filter(None, [state["normalizer"]])]
        state["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return type(self.backend).from_str(json.dumps(state))
