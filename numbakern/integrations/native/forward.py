"""Standing in for a model's `forward`, and remembering which way the model runs."""

import inspect
import threading
from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, Generic, TypeVar

from torch import Tensor

from ...runtime._compat import has_global_hooks, may_be_in_forward_mode, needs_dispatcher

Path = TypeVar("Path")


class Unsupported(Exception):
    """Carries the reason why a model or a call goes through the model's own modules."""


class State(Generic[Path]):
    """Keeps what `find` says of a model, for as long as the `watch` in that sees no change."""

    def __init__(self, find: Callable[[Any], Path]) -> None:
        self._find, self._lock = find, threading.Lock()
        self._path: Any = None

    def __reduce__(self) -> Any:
        return State, (self._find,)  # a copy of the model finds its own path

    def path(self, model: Any) -> Path:
        if (path := self._path) is None or not path.watch.sees_no_change():
            self._path = None  # and with it the weights that the model may have let go of
            with self._lock:
                path = self._path = self._path or self._find(model)
        return path


def check_unobserved(ids: Tensor) -> None:
    if needs_dispatcher(ids) or may_be_in_forward_mode() or has_global_hooks():
        raise Unsupported("a tracer, a profiler or a global hook is watching")


def replace_forward(model: Any, function: Callable[..., Any], state: State[Any]) -> None:
    """Calls then go to `function(model, state, ...)`."""
    forward: Any = partial(function, model, state)
    # `generate` asks for the signature at every token. Annotations would not all pickle.
    parameters = inspect.signature(model.forward).parameters.values()
    forward.__signature__ = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    model.forward = update_wrapper(forward, model.forward, ("__name__", "__doc__"), ())
