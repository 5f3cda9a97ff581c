"""Giving one object methods of ours, while its class and every other instance stay as they are.

A function set on the object would hold it, so that it outlived `del`, and a shallow copy would
still run the original. So the object gets a subclass, under the name of its own class.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

Extension = Callable[[Any], type]  # makes a subclass of the class that it is given
_ORIGIN = "_numbakern_origin"  # on such a subclass: the class, and the extensions on top of it


def _origin(kind: type) -> tuple[type, tuple[Extension, ...]]:
    return vars(kind).get(_ORIGIN, (kind, ()))


def _blank(base: type, extensions: tuple[Extension, ...]) -> Any:
    return object.__new__(_extended(base, extensions))


def _reduce(self: Any, _: Any) -> Any:
    """pickle would look the subclass up by its name, and find the class."""
    return _blank, _origin(type(self)), self.__getstate__()


@cache
def _extended(base: type, extensions: tuple[Extension, ...]) -> type:
    if not extensions:
        return base
    kind: Any = extensions[-1](_extended(base, extensions[:-1]))
    for name in ("__name__", "__qualname__", "__module__", "__doc__"):
        setattr(kind, name, getattr(base, name))
    setattr(kind, _ORIGIN, (base, extensions))
    kind.__reduce_ex__ = _reduce
    return kind


def own_class(thing: Any) -> Any:
    """The class that it would have without us."""
    return _origin(type(thing))[0]


def is_extended(thing: Any, extension: Extension) -> bool:
    return any(extension in _origin(kind)[1] for kind in type(thing).__mro__)


def extend(thing: Any, extension: Extension) -> None:
    if not is_extended(thing, extension):
        base, earlier = _origin(type(thing))
        thing.__class__ = _extended(base, (*earlier, extension))


def restore(thing: Any) -> None:
    thing.__class__ = own_class(thing)
