"""Noticing, at the least cost for each tensor, that something a plan relies on has changed.

With a thousand small tensors this is most of a step, so each check is one pass of `map` over a
list, which stays in C. Nothing here keeps a gradient or a moment alive.
"""

import weakref
from collections.abc import Mapping, Sequence
from operator import call, getitem, is_
from typing import Any

from torch import Tensor, UntypedStorage

from ..runtime.prepared import look_alike, storage_sizes
from . import shards
from .members import KernelWork


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class Watch:
    def __init__(self, works: Sequence[KernelWork]) -> None:
        self._params = [work.member.param for work in works]
        self._placements = list(map(shards.placement, self._params))
        self._is_sharded = any(self._placements)
        tensors = [work.param for work in works] + [work.grad for work in works]
        self._is_alike = look_alike(tensors)
        self._extents = self._measure(tensors)

        self._owners = [number for number, work in enumerate(works) for _ in work.state]
        self._keys = [key for work in works for key in work.state]
        state = [tensor for work in works for tensor in work.state.values()]
        self._state = list(map(weakref.ref, state))
        self._state_storages = [weakref.ref(tensor.untyped_storage()) for tensor in state]
        self._state_extents = addresses(state), storage_sizes(state)

    def _measure(self, tensors: list[Tensor]) -> tuple[list[int], ...]:
        params, grads = tensors[: len(self._params)], tensors[len(self._params) :]
        return addresses(params), list(map(Tensor.storage_offset, grads)), storage_sizes(tensors)

    def grad_addresses(self, grads: list[Tensor], states: Mapping[Tensor, Any]) -> list[int] | None:
        """Where the gradients lie now, or None if anything else about the tensors has changed."""
        try:
            owners = list(map(states.get, self._params)) if self._keys else []
            state = list(map(getitem, map(owners.__getitem__, self._owners), self._keys))
            tensors = self._params + grads
            if self._is_sharded:
                if list(map(shards.placement, grads)) != self._placements:
                    return None
                tensors, state = list(map(shards.local, tensors)), list(map(shards.local, state))
            is_same = (
                self._is_alike(*tensors)
                and self._measure(tensors) == self._extents
                and all(map(is_, state, map(call, self._state)))
                and addresses(state) == self._state_extents[0]
                and list(map(UntypedStorage.nbytes, map(call, self._state_storages)))
                == self._state_extents[1]
            )
        except (KeyError, TypeError):  # some of the state is gone
            return None
        return addresses(tensors[len(grads) :]) if is_same else None
