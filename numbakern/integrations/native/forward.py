"""Standing in for a model's `forward`, and remembering which way the model runs."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Any, NamedTuple

from torch import Tensor
from torch.compiler import disable, is_compiling

from ...decoder import Decoder, is_enabled
from ...models.tensors import Unsupported
from ...runtime._compat import has_global_hooks, may_be_in_forward_mode, needs_dispatcher
from ..subclassing import extend, is_extended, own_class
from .watch import STATE, Watch


class Path(NamedTuple):
    """How a model runs, for as long as `watch` sees no change."""

    watch: Watch
    decoder: Decoder | None
    reason: str = ""  # why there is none


class State:
    """`run(model, state, ...)` takes a call or raises Unsupported. `find(model)` gives its path."""

    def __init__(self, kind: Any, run: Callable[..., Any], find: Callable[[Any], Path]) -> None:
        self.kind, self.run, self.find = kind, run, find
        self._path: Path | None = None

    def __reduce__(self) -> Any:
        return State, (self.kind, self.run, self.find)  # a copy of the model finds its own path

    def decoder(self, model: Any) -> Decoder:
        """For the model as it is now. Raises Unsupported if there is none."""
        if (path := self._path) is None or not path.watch.sees_no_change(model):
            self._path = path = None  # and with it the weights that the model may have let go of
            self._path = path = self.find(model)
        if path.decoder is None:
            raise Unsupported(path.reason)
        return path.decoder


def _on_the_decoder(base: Any) -> type:
    # Where the compiler has given up on a frame, it would still take on its callees.
    run = disable(lambda state, /, *args, **kwargs: state.run(*args, **kwargs))

    @wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and is_enabled() and (state := self.__dict__.get(STATE)):
            with suppress(Unsupported):
                return run(state, self, state, *args, **kwargs)
        return base.forward(self, *args, **kwargs)

    # `generate` asks for the signature at every token.
    vars(forward)["__signature__"] = inspect.signature(base.forward)
    return type(base)("OnTheDecoder", (base,), {"forward": forward})


def check_unobserved(ids: Tensor) -> None:
    if needs_dispatcher(ids) or may_be_in_forward_mode() or has_global_hooks():
        raise Unsupported("a tracer, a profiler or a global hook is watching")


def replace_forward(model: Any, run: Callable[..., Any], find: Callable[[Any], Path]) -> None:
    vars(model)[STATE] = State(own_class(model), run, find)
    extend(model, _on_the_decoder)


def is_installed(model: Any) -> bool:
    return STATE in vars(model) and is_extended(model, _on_the_decoder)


def which_path(model: Any, find: Callable[[Any], Path], modules: str, if_not_ours: str) -> str:
    reason = find(model).reason if is_enabled() else "the native decoder is turned off"
    reason = reason or ("" if is_installed(model) else if_not_ours)
    return f"{modules}, since {reason}" if reason else "the native decoder"
