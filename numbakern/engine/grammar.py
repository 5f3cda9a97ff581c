"""An answer's form as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import regex

from .calls import is_plain_text, keywords
from .markup import REASONING, Calls, Form, Pairs

# Bounded, since a small model may otherwise write white space for ever.
_JSON_SPACE = r"[ \t\n]{1,40}"
_GAP = r"/[ \n]{1,4}/?"
_ANYTHING = "/(?s:.*)/"
_DEFINITIONS = ("$defs", "definitions")
_OF_PAIRS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, specials: Mapping[int, str]) -> None:
        self._ids = {spelling: token for token, spelling in specials.items()}
        self.lines: list[str] = []

    def rule(self, body: str, prefix: str = "rule") -> str:
        self.lines.append(f"{(name := f'{prefix}_{len(self.lines)}')}: {body}")
        return name

    def _pieces(self, text: str) -> list[str]:
        """Special tokens, and the texts between them."""
        known = sorted((s for s in self._ids if s in text), key=len, reverse=True)
        pieces = regex.split(f"({'|'.join(map(regex.escape, known))})", text) if known else [text]
        return [*filter(None, pieces)]

    def text(self, text: str) -> str:
        ids = self._ids
        return " ".join(f"<[{ids[p]}]>" if p in ids else _quoted(p) for p in self._pieces(text))

    def until(self, closing: str, body: str = _ANYTHING) -> str:
        """A text that fits `body`, and then `closing`, which it does not hold."""
        first = self._pieces(closing)[0]
        if first in self._ids:
            return f"{self.rule(f'{body} & {self.without(first)}', 'TEXT')} {self.text(closing)}"
        whole = self.rule(f"({body} & {self.without(closing.strip())}) {_quoted(first)}", "TEXT")
        return f"{whole} {self.text(closing.removeprefix(first))}"

    def without(self, text: str) -> str:
        return f"~({_ANYTHING} {_quoted(text)} {_ANYTHING})"

    def json(self, schema: Any, is_lenient: bool = False) -> str:
        options = {"whitespace_pattern": _JSON_SPACE, "lenient": is_lenient}
        schema = schema if isinstance(schema, Mapping) else {} if schema else {"not": {}}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")


def _pair(rules: _Rules, pairs: Pairs, key: str, schema: Any, is_lenient: bool) -> str:
    before, middle, after = regex.split("KEY|VALUE", pairs.layout)
    start, quote = before + key + middle, pairs.quote
    if quote is None or not is_plain_text(schema):
        return f"{rules.text(start)} {rules.json(schema, is_lenient)} {rules.text(after)}"
    if "enum" in schema:
        texts = (text for text in schema["enum"] if isinstance(text, str))
        return rules.rule(" | ".join(rules.text(start + quote + t + quote + after) for t in texts))
    least, most = int(schema.get("minLength", 0)), schema.get("maxLength")
    body = f"/(?s:.{{{least},{'' if most is None else int(most)}}})/"
    return f"{rules.text(start + quote)} {rules.until(quote + after, body)}"


def _pairs(rules: _Rules, pairs: Pairs, name: str, schema: Any, is_lenient: bool) -> str:
    """In the schema's order."""
    # Each value has a grammar of its own, in which "#" would no longer be the whole.
    others = keywords(schema) - _OF_PAIRS | {r for r in ['"$ref": "#"'] if r in json.dumps(schema)}
    if others and not is_lenient:
        raise ValueError(
            f"tools: the parameters of {name} have {min(others)}, which cannot be enforced in this "
            "model's markup; use only properties and $defs"
        )
    required = schema.get("required", ())
    extra = schema.get("additionalProperties", True)
    properties = {**schema.get("properties", {})}
    properties |= {key: extra for key in required if key not in properties}
    shared = {group: schema[group] for group in _DEFINITIONS if group in schema}
    choices: list[str] = []  # of the first pair, each with all that may follow it
    rest, may_be_none = "", True
    for key, own in reversed(properties.items()):
        own = {**shared, **own} if isinstance(own, Mapping) and "$ref" in str(own) else own
        pair = rules.rule(_pair(rules, pairs, key, own, is_lenient))
        is_needed = key in required
        choices = [f"{pair} {rest}", *([] if is_needed else choices)]
        rest = rules.rule(f"({rules.text(pairs.between)} {pair}){'' if is_needed else '?'} {rest}")
        may_be_none &= not is_needed
    return f"({' | '.join(choices)}){'?' if may_be_none else ''}" if choices else ""


def _calls(rules: _Rules, calls: Calls, form: Form, exact: Collection[str]) -> tuple[str, str]:
    """The rule for them all, and the same without their marker."""
    before, middle, after = regex.split("NAME|ARGUMENTS", calls.layout)
    bodies = {}
    for name, schema in form.tools.items():
        if calls.pairs:
            arguments = _pairs(rules, calls.pairs, name, schema, name not in exact)
        else:
            arguments = rules.json({"type": "object", **schema}, name not in exact)
        bodies[name] = rules.rule(f"{arguments} {rules.text(after)}")

    def call(start: str) -> str:
        heads = (f"{rules.text(start + name + middle)} {body}" for name, body in bodies.items())
        return rules.rule(" | ".join(heads))

    is_single = form.is_single or calls.between is None
    rest = "" if is_single else f"{call((calls.between or '') + before)}*"
    start = calls.opening + before
    whole, unmarked = (
        f"{call(text)} {rest} {rules.text(calls.closing)}"
        for text in (start, start.removeprefix(calls.marker))
    )
    return whole, unmarked


def grammar_of(
    form: Form, specials: Mapping[int, str], schema: Any, must_call: bool, exact: Collection[str]
) -> str:
    """Any reasoning, and then calls, JSON that fits `schema`, or for no schema a text.

    The schemas of the tools in `exact` must be enforced in full.
    """
    rules, thought, calls = _Rules(specials), form.thought, form.calls
    answer = rules.text(thought.answer) if thought else ""
    gap = "" if answer else _GAP  # before a header, it would be text
    whole, unmarked = _calls(rules, calls, form, exact) if calls else ("", "")
    choices = [f"{gap} {whole}"] if calls else []
    if schema is not None and not must_call:
        choices.append(f"{gap} {answer} {rules.json(schema)}")
    elif calls and not must_call:
        starts = [calls.marker or "{", *([thought.opening] if thought else [])]
        unlike = (f"~(/\\s*/ {_quoted(start)} {_ANYTHING})" for start in starts)
        text = " & ".join([_ANYTHING, *unlike, *map(rules.without, filter(None, [calls.alias]))])
        if calls.marker and not answer:  # so calls may follow a text
            choices.append(f"{rules.until(calls.marker, text)} {unmarked}")
            text += f" & {rules.without(calls.marker)}"
        choices.append(f"{answer} {rules.rule(text, 'TEXT')}")
    start = rules.rule(" | ".join(choices))
    if thought and form.channel == REASONING:
        start = f"{rules.until(thought.closing)} {start}"
    elif thought:
        start = f"({gap} {rules.text(thought.opening)} {rules.until(thought.closing)})? {start}"
    # With no forcing, the model itself chooses the tokens that spell a fixed text.
    return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *rules.lines])
