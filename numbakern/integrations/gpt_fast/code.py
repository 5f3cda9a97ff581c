"""What the user's classes run: to notice when it is replaced, and to look for thresholds in it.

A window or a clamp shows only on long or rare inputs, which no probe reaches. But it needs a
number, and gpt-fast's own code has none but those of axes.
"""

from collections.abc import Iterable, Iterator, Mapping
from dis import get_instructions
from types import CodeType, FunctionType
from typing import Any

from ..native import Unsupported, own_forward

_AXES = range(-4, 5)
_ROOTS = ("forward", "__call__", "update")  # the last is the cache's
_LIBRARIES = ("torch", "numbakern", "builtins")
_ABSENT = object()


def _is_the_users(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] not in _LIBRARIES


def _leaves(part: Any) -> Iterator[Any]:
    if isinstance(part, CodeType):
        yield part
        part = part.co_consts
    if isinstance(part, (tuple, frozenset)):
        for member in part:
            yield from _leaves(member)
    else:
        yield part


class Code:
    """The methods, functions and values that calling these classes' modules can reach by name."""

    def __init__(self, classes: Iterable[type]) -> None:
        self._classes = [vars(b) for kind in classes for b in kind.__mro__ if _is_the_users(b)]
        self._names: dict[tuple[int, str], tuple[Mapping[str, Any], str, Any]] = {}
        self._numbers: set[float] = set()
        self._functions: set[FunctionType] = set()
        self._follow(_ROOTS, self._classes)

    def _follow(self, names: Iterable[str], spaces: list[Any]) -> None:
        for name in names:
            for space in spaces:
                value = space.get(name, _ABSENT)
                if value is not _ABSENT or name in _ROOTS:
                    self._names[id(space), name] = space, name, value
                    self._read(own_forward(getattr(value, "__func__", value)))

    def _read(self, value: Any) -> None:
        if isinstance(value, (int, float)):
            self._numbers.add(value)
        elif isinstance(value, FunctionType) and value not in self._functions:
            self._functions.add(value)
            if _is_the_users(value):
                self._read_function(value)

    def _read_function(self, function: FunctionType) -> None:
        cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).values())
        for leaf in _leaves((function.__code__, cells, defaults)):
            if isinstance(leaf, CodeType):
                self._follow(leaf.co_names, self._classes)
                reads = (i.argval for i in get_instructions(leaf) if i.opname == "LOAD_GLOBAL")
                self._follow(reads, [function.__globals__])
            else:
                self._read(leaf)

    def check(self) -> None:
        if unknown := [number for number in self._numbers if number not in _AXES]:
            raise Unsupported(f"the model's code has the number {unknown[0]}, unlike gpt-fast's")

    def is_unchanged(self) -> bool:
        return all(space.get(name, _ABSENT) is value for space, name, value in self._names.values())
