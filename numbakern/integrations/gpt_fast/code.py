"""What the user's classes run: to notice when it is replaced, and to look for thresholds in it.

A window or a clamp shows only on long or rare inputs, which no trial reaches. But it needs a
number, and gpt-fast's own code has none but those of axes.
"""

from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from ..native.watch import Entry

AXES = range(-4, 5)
_ROOTS = ("forward", "__call__", "update")  # the last is the cache's
_LIBRARIES = ("torch", "numbakern", "builtins")


def _is_the_users(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] not in _LIBRARIES


def _leaves(part: Any) -> Iterator[Any]:
    yield part
    members = part.co_consts if isinstance(part, CodeType) else part
    for member in members if isinstance(members, tuple | frozenset) else ():
        yield from _leaves(member)


def reached(classes: Iterable[type]) -> tuple[list[Entry], list[float]]:
    """The names that calling these classes' modules can lead to, and the numbers on the way."""
    spaces = [vars(base) for kind in classes for base in kind.__mro__ if _is_the_users(base)]
    entries: list[Entry] = [(space, name) for space in spaces for name in _ROOTS]
    waiting, numbers, seen = [space.get(name) for space, name in entries], [], set()
    while waiting:
        value = getattr(found := waiting.pop(), "__func__", found)
        if isinstance(value, int | float):
            numbers.append(value)
        elif isinstance(value, FunctionType) and _is_the_users(value) and value not in seen:
            seen.add(value)
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
            defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).values())
            leaves = [*_leaves((value.__code__, cells, defaults))]
            names = {
                name for leaf in leaves if isinstance(leaf, CodeType) for name in leaf.co_names
            }
            more = [(s, name) for s in (*spaces, value.__globals__) for name in names if name in s]
            entries += more
            waiting += leaves + [space[name] for space, name in more]
    return entries, numbers
