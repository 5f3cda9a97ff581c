"""Noticing, at every token, that a model has been edited since it was described."""

import re
from collections.abc import Iterable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

from ...quantized.tensor import QuantizedWeight
from ...runtime._compat import MODULES, versions
from ...runtime.fingerprints import fingerprinter
from ...runtime.identities import edits, identities

STATE = "_numbakern_path"  # the attribute of a model that leads to its watch
_IDLE = re.compile("state_dict|backward|with_kwargs|always_called")  # these change no output
_NEVER_CALLED = (nn.ModuleDict, nn.ParameterDict)  # of which an adapter brings many
_forward_of = attrgetter("forward")


class Watch:
    """Which objects a model's modules, its config and some more `sources` hold, as they are now.

    The decoder reads tensors where they lie, except those that it has `copied`. A write to one of
    these shows in its version, or if it went through `.data`, in its sums when a sequence starts.
    """

    def __init__(
        self, model: Any, sources: Iterable[dict[str, Any]] = (), copied: Iterable[Tensor] = ()
    ) -> None:
        holders = [module for module in model.modules() if type(module) in _NEVER_CALLED]
        modules = [module for module in model.modules() if type(module) not in _NEVER_CALLED]
        tensors, self._copied = (*model.parameters(), *model.buffers()), tuple(copied)
        self._counted = [tensor for tensor in self._copied if not tensor.is_inference()]
        weights = [t for t in tensors if isinstance(t, QuantizedWeight)]
        self._config, self._classes = model.config, list({type(module) for module in modules})
        self._objects = (*modules[1:], *weights, model.config)  # not the model, which holds this
        # Children, parameters, buffers and each kind of hook have a dict of their own.
        tables = [(name, v) for m in modules for name, v in vars(m).items() if isinstance(v, dict)]
        self._tables = tuple(table for name, table in tables if not _IDLE.search(name))
        self._tables += (*sources, *(vars(holder)[MODULES] for holder in holders))
        self._lists = [v for m in modules for v in vars(m).values() if type(v) is list]
        # Kept, so that no new object can take the address of one of these.
        self._kept = [list(table.values()) for table in (*map(vars, self._objects), *self._tables)]
        self._kept.append([value for name, value in vars(model).items() if name != STATE])
        self._edits, self._identities = 0, identities((model, *self._objects), self._tables)
        self._seen, self._sums = self._look(), self._add_up()

    def _look(self) -> tuple[Any, ...]:
        return (
            tuple(map(_forward_of, self._classes)),
            tuple(vars(self._config).get("layer_types") or ()),
            [*map(len, self._lists)],  # such as PEFT's merged adapters
            self._copied and (versions(self._counted), fingerprinter()((), self._copied)),
        )

    def _add_up(self) -> list[bytes]:
        return [t.detach().sum(0).float().numpy().tobytes() for t in self._copied]

    def sees_no_change(self, model: Any, is_start: bool = False) -> bool:
        objects = (model, *self._objects)
        if (now := edits(objects, self._tables)) != self._edits:
            if identities(objects, self._tables) != self._identities:
                return False
            self._edits = now
        return self._look() == self._seen and (not is_start or self._add_up() == self._sums)
