"""Values as models write them in calls: in JSON, in Python, or with Gemma 4's quotes."""

import ast
import json
import warnings
from typing import Any

import regex

_WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_QUOTED = r"""("(?:[^"\\]++|\\.)*+"|'(?:[^'\\]++|\\.)*+')"""
_VERBATIM = r'<\|"\|>(.*?)<\|"\|>'


def _unquoted(text: str) -> str:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return ast.literal_eval(text.replace("\n", "\\n"))
    except SyntaxError as error:
        raise ValueError(error) from None


class Cursor:
    """A place in a text. Each step first skips white space, and raises ValueError if it fails."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def take(self, pattern: str) -> Any:
        """The match, if the text goes on with one."""
        if found := regex.compile(rf"\s*(?:{pattern})", regex.DOTALL).match(self.text, self.at):
            self.at = found.end()
        return found

    def expect(self, pattern: str) -> Any:
        if not (found := self.take(pattern)):
            raise ValueError(f"expected {pattern} at {self.at}")
        return found

    def value(self) -> Any:
        if found := self.take(_VERBATIM):
            return found[1]
        if found := self.take(_QUOTED):
            return _unquoted(found[1])
        if self.take(r"\["):
            return [self.value() for _ in self._items(r"\]")]
        if self.take(r"\{"):
            return {self._key(): self.value() for _ in self._items(r"\}")}
        word = self.expect(rf"(-?\d[\d.eE+-]*|{'|'.join(_WORDS)})")[1]
        return _WORDS[word] if word in _WORDS else json.loads(word)

    def _key(self) -> str:
        found = self.take(r"""([^\s"'<:,{}][^:,{}]*)""")
        key = found[1].rstrip() if found else self.value()
        self.expect(":")
        return str(key)

    def _items(self, closing: str) -> Any:
        """Yields before each one."""
        while not self.take(closing):
            yield
            if not self.take(","):
                self.expect(closing)
                return


def whole_value(text: str) -> Any:
    value = (cursor := Cursor(text)).value()
    cursor.expect(r"\Z")
    return value
