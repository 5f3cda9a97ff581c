"""Text to tokens and back, and a conversation through its chat template."""

import json
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = Mapping[str, Any]
Templates = str | dict[str, str] | None


class _Generation(Extension):
    """`{% generation %}` only marks the assistant's text, for training."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    """In a sandbox, with what templates expect of transformers."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    sandbox.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
    return sandbox.from_string(template)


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


class Tokenizer:
    """`roles` has the spellings of "bos_token" and its like, which templates use."""

    def __init__(self, backend: Any, roles: Mapping[str, Any], templates: Templates) -> None:
        self.backend, self.roles, self.templates = backend, dict(roles), templates
        self._mark = secrets.token_hex(8)  # breaks up a special token's spelling

    @cached_property
    def added(self) -> dict[int, Any]:
        """The `AddedToken`s, by their ids."""
        return self.backend.get_added_tokens_decoder()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """A special token's spelling is that token."""
        check_unicode(text)
        return self.backend.encode(text, add_special_tokens=add_special_tokens).ids

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = True) -> str:
        return self.backend.decode(tokens, skip_special_tokens)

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
        usual = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            template = _compiled(self.template(bool(variables.get("tools"))))
            return template.render(self.roles | usual | variables | {"messages": messages})
        except (jinja2.TemplateError, TypeError, LookupError) as error:
            raise ValueError(f"the model's chat template refuses these messages: {error}") from None

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        """Only the template writes special tokens. What a message or a tool spells stays text."""

        def marked(text: str) -> str:
            return self._spellings.sub(lambda found: found[0] + self._mark, text)

        text = self.render(_each_text(messages, marked), **_each_text(variables, marked))
        if self._mark not in text:
            return self.encode(text, add_special_tokens=False)
        check_unicode(text)
        return self._unmarking.encode(text, add_special_tokens=False).ids

    @cached_property
    def _spellings(self) -> re.Pattern[str]:
        """Matches the first character of each special token."""
        specials = (token.content for token in self.added.values() if token.special)
        starts = (f"{re.escape(s[0])}(?={re.escape(s[1:])})" for s in specials if len(s) > 1)
        return re.compile("|".join(starts) or "(?!)")

    @cached_property
    def _unmarking(self) -> Any:
        """A copy that takes the marks out again, after it has looked for special tokens."""
        if self.backend is None:
            raise ValueError("a message spells a special token, which this tokenizer cannot take")
        state = json.loads(self.backend.to_str())
        for token in state["added_tokens"]:
            token["normalized"] &= not token["special"]
        removal = {"type": "Replace", "pattern": {"String": self._mark}, "content": ""}
        steps = [removal, *filter(None, [state["normalizer"]])]
        state["normalizer"] = {"type": "Sequence", "normalizers": steps}
        return type(self.backend).from_str(json.dumps(state))
