"""A file's keys, each read as the type that it must have."""

import math
import reprlib
from pathlib import Path
from typing import Any

from .errors import GGUFError, damaged, unsupported

REQUIRED: Any = object()


class Metadata:
    """The keys under one prefix. It remembers what was asked for, to tell what was overlooked."""

    def __init__(self, path: Path, values: dict[str, Any], prefix: str = "") -> None:
        self.path, self._values, self._prefix = path, values, prefix
        self._asked: set[str] = set()

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.path, self._values, f"{self._prefix}{prefix}.")

    def unread(self) -> list[str]:
        keys = [key for key in self._values if key.startswith(self._prefix)]
        return [key[len(self._prefix) :] for key in keys if key not in self._asked]

    def _describe(self, key: str) -> str:
        return f"{self._prefix}{key} is {reprlib.repr(self._values.get(self._prefix + key))}"

    def invalid(self, key: str, expected: str) -> GGUFError:
        return damaged(self.path, f"{self._describe(key)}, but must be {expected}")

    def refusal(self, key: str, reason: str = "which numbakern cannot honour") -> GGUFError:
        return unsupported(self.path, f"{self._describe(key)}, {reason}")

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        self._asked.add(self._prefix + key)
        value = self._values.get(self._prefix + key, default)
        if value is REQUIRED:
            raise damaged(self.path, f"{self._prefix}{key} is missing")
        return value

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def text(self, key: str, default: str = REQUIRED) -> str:
        if not isinstance(value := self.get(key, default), str):
            raise self.invalid(key, "text")
        return value

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), bool):
            raise self.invalid(key, "true or false")
        return value

    def count(self, key: str, default: int = REQUIRED, *, least: int = 1, most: int = 2**20) -> int:
        value = self.get(key, default)
        if isinstance(value, list) and value:  # one for each layer
            if any(item != value[0] for item in value):
                raise self.refusal(key, "and numbakern needs all layers alike")
            value = value[0]
        if type(value) is not int or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most}")
        return value

    def counts(self, key: str, layers: int, *, least: int = 1, most: int = 2**20) -> list[int]:
        """One for each layer, whether or not the file lists them."""
        value = self.get(key)
        values = value[:layers] if isinstance(value, list) else [value] * layers
        if len(values) != layers or any(
            type(n) is not int or not least <= n <= most for n in values
        ):
            raise self.invalid(key, f"a whole number from {least} to {most}, for each layer")
        return values

    def positive(self, key: str, default: float = REQUIRED) -> float:
        """Writers put 0 for a number that is not set."""
        value = self.get(key, default)
        if value == 0:
            value = default
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(key, "a positive number")
        return float(value)

    def array(self, key: str, kind: type, length: int | None = None) -> list[Any]:
        value = self.get(key)
        if not isinstance(value, list) or (value and type(value[0]) is not kind):
            raise self.invalid(key, f"a list of {kind.__name__}")
        if length is not None and len(value) != length:
            raise self.invalid(key, f"{length} long, not {len(value)}")
        return value

    def insist(self, allowed: dict[str, Any]) -> None:
        """Refuse those of these keys that nothing has read, unless they have the given value."""
        for key in self.unread():
            if key in allowed and self.get(key) != allowed[key]:
                raise self.refusal(key)
