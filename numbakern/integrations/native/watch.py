"""Noticing, at every call, that a model has been edited since it was described."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from operator import attrgetter, call, is_
from typing import Any

from torch import Tensor

from ...decoder import Decoder
from ...decoder.description import tensors_in
from ...quantized.tensor import QuantizedWeight
from ...runtime.fingerprints import fingerprinter
from ...runtime.views import bytes_in

STATE = "_numbakern_path"  # the attribute of a model that leads to its watch
# Attributes that change no output, or that change only together with another.
_IDLE = re.compile(
    rf"state_dict|backward|with_kwargs|always_called|non_persistent|_is_hf|{STATE}"
    r"|^(codes|scales)\d|^(in|out)_features$"
)
_forward_of = attrgetter("forward")
Entry = tuple[Mapping[str, Any], str]


def _attributes(thing: Any) -> Iterator[tuple[str, Any]]:
    return (item for item in vars(thing).items() if not _IDLE.search(item[0]))


class Watch:
    """Which objects a model's modules, its config and some more `entries` hold, as they are now.

    The decoder reads most `tensors` where they lie, and so follows their values. Of the rest it has
    views or copies, so here are their addresses, and the bytes of those that were copied.
    """

    def __init__(
        self,
        model: Any,
        entries: Iterable[Entry] = (),
        decoder: Decoder | None = None,
        tensors: Iterable[Tensor] = (),
    ) -> None:
        _, *modules = model.modules()  # not the model, which holds this
        weights = (weight for weight in model.parameters() if isinstance(weight, QuantizedWeight))
        self._objects = [*modules, *weights, model.config]
        self._classes = [*{kind for m in (model, *modules) for kind in type(m).__mro__[:-1]}]
        self._classes = [kind for kind in self._classes if "forward" in vars(kind)]
        # Children, parameters, buffers and each kind of hook have a dict of their own.
        values = [value for thing in (model, *self._objects) for _, value in _attributes(thing)]
        tables = [value for value in values if isinstance(value, dict)]
        self._lists = [value for value in values if type(value) is list]
        self._sized = [*map(vars, self._objects), *tables, *self._lists]
        entries = [
            *entries,
            *((vars(thing), name) for thing in self._objects for name, _ in _attributes(thing)),
            *((table, key) for table in tables for key in table),
        ]
        self._getters, self._keys = [table.get for table, _ in entries], [k for _, k in entries]
        self._own_keys = [name for name, _ in _attributes(model)]

        held = [*tensors_in(decoder.description)] if decoder else []
        ids, memories = {*map(id, held)}, {t.untyped_storage().data_ptr() for t in held}
        self._loose = tuple(t for t in tensors_in([*tensors]) if id(t) not in ids)
        self._copied = [t for t in self._loose if t.untyped_storage().data_ptr() not in memories]
        self._bytes = [bytearray(bytes_in(tensor)) for tensor in self._copied]
        self._held, self._sizes = [*self._holdings(model)], self._measure(model)

    def _holdings(self, model: Any) -> Iterator[Any]:
        return chain(
            map(vars(model).get, self._own_keys),
            map(call, self._getters, self._keys),
            map(vars, self._objects),
            map(type, self._objects),
            map(_forward_of, self._classes),
            *self._lists,
        )

    def _measure(self, model: Any) -> tuple[Any, ...]:
        places = fingerprinter()((), self._loose) if self._loose else None
        return len(vars(model)), [*map(len, self._sized)], places

    def sees_no_change(self, model: Any) -> bool:
        return (
            self._measure(model) == self._sizes
            and all(map(is_, self._holdings(model), self._held))
            and all(map(bytearray.__eq__, self._bytes, map(bytes_in, self._copied)))
        )
