"""Calls of tools, read from a family's markup and written in it."""

import json
import secrets
import string
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import regex

from .literals import Cursor, whole_value
from .markup import NAME, Calls, Form, Pairs

ID_LENGTH = 9  # Mistral's templates take no other
_OBJECT = r'\{"name": "NAME".*ARGUMENTS\}'  # which a model may write in any order
_REMARKS = {"description", "title", "default", "examples", "deprecated", "$comment", "$schema"}
_TYPES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
}


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object
    id: str

    @property
    def record(self) -> dict[str, Any]:
        """As in OpenAI's messages."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


def keywords(schema: Any) -> set[str]:
    """Those that constrain a value."""
    return schema.keys() - _REMARKS if isinstance(schema, Mapping) else set()


def is_plain_text(schema: Any) -> bool:
    """Whether a grammar can hold a text to it even without JSON's quotes."""
    found = keywords(schema)
    allowed = ({"type", "minLength", "maxLength"}, {"type", "enum"})
    return "type" in found and schema["type"] == "string" and any(found <= a for a in allowed)


def _types(schema: Any, root: Mapping[str, Any]) -> set[str]:
    """That a value may have. It is empty if the schema does not tell."""
    if not isinstance(schema, Mapping):
        return set()
    if isinstance(target := schema.get("$ref"), str):
        *_, group, name = ["", *target.split("/")]
        return _types(root.get(group, {}).get(name), root)
    if given := schema.get("type"):
        return {given} if isinstance(given, str) else set(given)
    listed = schema.get("enum", [schema["const"]] if "const" in schema else [])
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in schema.get(key, ())]
    of_values = (_TYPES.get(type(value), {"string"}) for value in listed)
    return set().union(*of_values, *(_types(option, root) for option in options))


def _typed(text: str, key: str, parameters: Mapping[str, Any], is_enforced: bool) -> Any:
    """Between tags, only the schema tells the number 1 from the text "1"."""
    schema = parameters.get("properties", {}).get(key)
    if is_enforced:
        return text if is_plain_text(schema) else json.loads(text)
    try:
        value = whole_value(text)
    except ValueError:
        return text
    types = _types(schema, parameters)
    is_text = isinstance(value, str) or ("string" in types and not types & _TYPES[type(value)])
    return text if is_text else value


def _loose(layout: str) -> str:
    """A pattern for it with any white space, or none, between its tags and words."""
    return r"\s*".join(map(regex.escape, regex.findall(r"[^\s>\]]*[>\]]|\S+", layout)))


def _read_pairs(cursor: Cursor, pairs: Pairs, tail: str, schema: Any, form: Form) -> dict[str, Any]:
    """Up to `tail`, and past it."""
    before, middle, after = regex.split("KEY|VALUE", pairs.layout)
    arguments: dict[str, Any] = {}
    while not cursor.take(tail):
        if arguments:
            cursor.expect(_loose(pairs.between))
        if pairs.quote != "":
            key = cursor.expect(f"([^=:]+){_loose(middle)}")[1].strip()
            arguments[key] = cursor.value()
            continue
        # A text may hold the closing tag, so only one that more markup follows is taken for it.
        closing = rf"{_loose(after)}(?=\s*(?:{_loose(before)}|{tail}))"
        key, text = cursor.expect(
            f"{_loose(before)}([^<>]+){_loose(middle)}(.*?){closing}"
        ).groups()
        if middle.endswith("\n"):
            text = text.removeprefix("\n").removesuffix("\n")
        arguments[key] = _typed(text, key, schema or {}, form.is_enforced)
    return arguments


def _read_call(cursor: Cursor, calls: Calls, form: Form, is_last: bool) -> ToolCall:
    if len(sides := regex.split(_OBJECT, calls.layout)) == 2:
        before, after = sides
        cursor.expect(_loose(before))
        if not isinstance(whole := cursor.value(), dict):
            raise ValueError("a call is no object")
        name, arguments = whole.get("name"), whole.get("arguments", whole.get("parameters", {}))
        arguments = whole_value(arguments) if isinstance(arguments, str) else arguments
    else:
        before, middle, after = regex.split("NAME|ARGUMENTS", calls.layout)
        name = cursor.expect(calls.head or rf"{_loose(before)}\s*({NAME})\s*{_loose(middle)}")[1]
        if calls.pairs:
            tail, after = regex.fullmatch(r"(?s)([)}]|.*?>)(.*)", after).groups()
            arguments = _read_pairs(cursor, calls.pairs, _loose(tail), form.tools.get(name), form)
        else:
            arguments = cursor.value()
    cursor.expect(_loose(after) + r"|\Z" * is_last)  # a model may end before the last tag
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call lacks its name or its arguments")
    if not calls.marker and name not in form.tools:
        raise ValueError("with no tag before it, this is just JSON")
    letters = (secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    # JSON can spell half a character, which only an escape can carry.
    return ToolCall(name, written.encode(errors="backslashreplace").decode(), "".join(letters))


def read_calls(text: str, form: Form, is_last: bool = True) -> tuple[list[ToolCall], int]:
    """The whole calls that a text starts with, and where they end.

    Unless `is_last`, more text may follow, and only calls that it cannot undo are whole.
    """
    assert form.calls
    calls, cursor, found, end = form.calls, Cursor(text), list[ToolCall](), 0
    try:
        if calls.opening:
            cursor.expect(calls.trigger)
            cursor.expect(_loose(calls.opening.removeprefix(calls.marker)))
        while True:
            found.append(_read_call(cursor, calls, form, is_last))
            end = cursor.at
            cursor.expect(";?" if calls.between is None else _loose(calls.between))
    except (ValueError, RecursionError):
        cursor.at = end
    if found:  # of which a model may leave out the last tag
        cursor.take(_loose(calls.closing)) or cursor.take(r"\]\s*\Z")
    return found, cursor.at


def write_calls(calls: Calls, given: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """Each is a name and its arguments."""

    def written(value: Any, quote: str | None = None) -> str:
        is_bare = isinstance(value, str) and quote is not None
        return f"{quote}{value}{quote}" if is_bare else json.dumps(value, ensure_ascii=False)

    def one(name: str, arguments: Mapping[str, Any]) -> str:
        text = written(arguments)
        if pairs := calls.pairs:
            before, middle, after = regex.split("KEY|VALUE", pairs.layout)
            text = pairs.between.join(
                before + key + middle + written(value, pairs.quote) + after
                for key, value in arguments.items()
            )
        before, middle, after = regex.split("NAME|ARGUMENTS", calls.layout)
        return before + name + middle + text + after

    return calls.opening + (calls.between or "").join(one(*call) for call in given) + calls.closing
