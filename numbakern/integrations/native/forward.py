"""Standing in for a model's `forward`, and remembering which way the model runs.

The class's `forward` is wrapped, and looks for a `State` on the instance. A function on the
instance would hold the model, which would outlive `del`, and a shallow copy would run the original.
"""

import inspect
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.compiler import disable, is_compiling

from ...decoder import is_enabled
from ...runtime._compat import has_global_hooks, may_be_in_forward_mode, needs_dispatcher
from .watch import STATE

Path = TypeVar("Path")
_locks: dict[int, threading.Lock] = {}  # by process, since a fork can leave one held


class Unsupported(Exception):
    """Carries the reason why a model or a call goes through the model's own modules."""


class State(Generic[Path]):
    """Keeps what `find` says of a model, for as long as the `watch` in that sees no change.

    `run(model, state, ...)` takes a call, or raises Unsupported.
    """

    def __init__(self, kind: Any, run: Callable[..., Any], find: Callable[[Any], Path]) -> None:
        self.run, self._kind, self._find = run, kind, find
        self._path: Any = None
        if not hasattr(kind.forward, STATE):
            kind.forward = _wrapped(kind.forward)

    def __reduce__(self) -> Any:
        return State, (self._kind, self.run, self._find)  # a copy of the model finds its own path

    def path(self, model: Any, is_start: bool = False) -> Path:
        """`is_start` is whether this call starts a sequence, which is worth a closer look."""
        if (path := self._path) is None or not path.watch.sees_no_change(model, is_start):
            self._path = None  # and with it the weights that the model may have let go of
            with _locks.setdefault(os.getpid(), threading.Lock()):
                path = self._path = self._find(model)
        return path


def _wrapped(own: Callable[..., Any]) -> Callable[..., Any]:
    # Where the compiler has given up on a frame, it would still take on its callees.
    run = disable(lambda state, /, *args, **kwargs: state.run(*args, **kwargs))

    @wraps(own)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and is_enabled() and (state := self.__dict__.get(STATE)):
            with suppress(Unsupported):
                return run(state, self, state, *args, **kwargs)
        return own(self, *args, **kwargs)

    # `generate` asks for the signature at every token.
    vars(forward).update({STATE: own, "__signature__": inspect.signature(own)})
    return forward


def own_forward(function: Any) -> Any:
    """What a function of ours stands in for, or any other function itself."""
    is_ours = getattr(function, "__globals__", None) is globals()
    return function.__wrapped__ if is_ours else function


def check_unobserved(ids: Tensor) -> None:
    if needs_dispatcher(ids) or may_be_in_forward_mode() or has_global_hooks():
        raise Unsupported("a tracer, a profiler or a global hook is watching")


def replace_forward(model: Any, run: Callable[..., Any], find: Callable[[Any], Any]) -> None:
    vars(model)[STATE] = State(type(model), run, find)


def is_installed(model: Any) -> bool:
    return STATE in vars(model)
