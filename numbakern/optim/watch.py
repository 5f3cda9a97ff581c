"""Noticing, at the least cost for each tensor, that something a plan relies on has changed.

With a thousand small tensors this is most of a step, so each check is one pass of `map` over a
list, which stays in C. Nothing here keeps a gradient or a moment alive.
"""

import weakref
from collections.abc import Mapping, Sequence
from operator import call, getitem
from typing import Any

from torch import Tensor, UntypedStorage

from ..runtime.prepared import look_alike, storage_sizes
from . import shards
from .members import KernelWork


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class Watch:
    """The parameters, gradients and state of `works`, as they are now."""

    def __init__(self, works: Sequence[KernelWork]) -> None:
        self._params = [work.member.param for work in works]
        self._placements = list(map(shards.placement, self._params))
        self._is_sharded = any(self._placements)
        self._owners = [number for number, work in enumerate(works) for _ in work.state]
        self._keys = [key for work in works for key in work.state]

        written = [w.param for w in works] + [t for w in works for t in w.state.values()]
        grads = [work.grad for work in works]
        self._is_alike = look_alike(written + grads)
        self._storages: list[Any] = [weakref.ref(tensor.untyped_storage()) for tensor in written]
        self._extents = self._measure(written, grads)

    def _measure(self, written: list[Tensor], grads: list[Tensor]) -> tuple[list[Any], ...]:
        """What is written must stay where it is. A gradient may move, to a storage as large."""
        return (
            addresses(written),
            list(map(UntypedStorage.nbytes, map(call, self._storages))),
            list(map(Tensor.storage_offset, grads)),
            storage_sizes(grads),
        )

    def grad_addresses(self, grads: list[Tensor], states: Mapping[Tensor, Any]) -> list[int] | None:
        """Where the gradients lie now, or None if anything else about the tensors has changed."""
        try:
            owners: list[Any] = list(map(states.get, self._params)) if self._keys else []
            written: list[Any] = [
                *self._params,
                *map(getitem, map(owners.__getitem__, self._owners), self._keys),
            ]
            if self._is_sharded:
                if list(map(shards.placement, grads)) != self._placements:
                    return None
                written, grads = list(map(shards.local, written)), list(map(shards.local, grads))
            if self._is_alike(*written, *grads) and self._measure(written, grads) == self._extents:
                return addresses(grads)
        except (KeyError, TypeError):  # some of the state, or a storage, is gone
            pass
        return None
