"""Noticing, at every token, that a model has been edited since it was described."""

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from ...quantized.tensor import QuantizedWeight
from ...runtime.identities import identities

STATE = "_numbakern_path"  # the attribute of a model that leads to its watch
_IDLE = re.compile("state_dict|backward|with_kwargs|always_called")  # these change no output
_forward_of = attrgetter("forward")


class Watch:
    """Which objects a model's modules, its config and some more `sources` hold, as they are now.

    Values of tensors are not its business: the decoder reads those where they lie.
    """

    def __init__(self, model: Any, sources: Iterable[dict[str, Any]] = ()) -> None:
        modules, tensors = list(model.modules()), (*model.parameters(), *model.buffers())
        weights = [t for t in tensors if isinstance(t, QuantizedWeight)]
        self._config, self._classes = model.config, list({type(module) for module in modules})
        self._objects = (*modules[1:], *weights, model.config)  # not the model, which holds this
        # Children, parameters, buffers and each kind of hook have a dict of their own.
        tables = [(name, v) for m in modules for name, v in vars(m).items() if isinstance(v, dict)]
        self._tables = tuple(table for name, table in tables if not _IDLE.search(name))
        self._tables += tuple(sources)
        # Kept, so that no new object can take the address of one of these.
        self._kept = [list(table.values()) for table in (*map(vars, self._objects), *self._tables)]
        self._kept.append([value for name, value in vars(model).items() if name != STATE])
        self._seen = self._look(model)

    def _look(self, model: Any) -> tuple[Any, ...]:
        return (
            identities((model, *self._objects), self._tables),
            tuple(map(_forward_of, self._classes)),
            tuple(vars(self._config).get("layer_types") or ()),
        )

    def sees_no_change(self, model: Any) -> bool:
        return self._look(model) == self._seen
