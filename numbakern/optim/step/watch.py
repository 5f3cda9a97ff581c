"""Noticing, at the least cost for each tensor, that something a plan relies on has changed.

With a thousand small tensors this is most of a step, so each pass over them stays in C. Nothing
here keeps a gradient or a moment alive.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import compress, repeat
from operator import getitem
from typing import Any

from torch import Tensor

from ...runtime.fingerprints import fingerprinter
from .. import shards
from .members import KernelWork

States = Mapping[Tensor, Any]


def addresses(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _fingerprint_each(grads: Sequence[Tensor]) -> list[Hashable]:
    return list(map(fingerprinter(), zip(grads), repeat(())))


class Watch:
    """The parameters, gradients and state of `works`, as they are now."""

    def __init__(self, works: Sequence[KernelWork]) -> None:
        self._params = [work.member.param for work in works]
        self._placements = list(map(shards.placement, self._params))
        self._is_sharded = any(self._placements)
        self._owners = [number for number, work in enumerate(works) for _ in work.state]
        self._keys = [key for work in works for key in work.state]
        written = (*(w.param for w in works), *(t for w in works for t in w.state.values()))
        grads = tuple(work.grad for work in works)
        self._fingerprint = fingerprinter()(grads, written)
        self._written_fingerprint = fingerprinter()((), written)
        self._grad_fingerprints = _fingerprint_each(grads)

    def _written(self, states: States) -> tuple[Any, ...] | None:
        owners: list[Any] = list(map(states.get, self._params)) if self._keys else []
        try:
            state = map(getitem, map(owners.__getitem__, self._owners), self._keys)
            written = (*self._params, *state)
        except (KeyError, TypeError):  # some of the state is gone
            return None
        return tuple(map(shards.local, written)) if self._is_sharded else written

    def is_written_unchanged(self, states: States) -> bool:
        written = self._written(states)
        now = written and fingerprinter()((), written)
        return bool(now) and now == self._written_fingerprint

    def grad_addresses(
        self, grads: list[Any], states: States, is_active: list[bool] | None
    ) -> list[int] | None:
        """Where the gradients lie now, or None if anything else about the tensors has changed.

        `is_active` says which gradients exist, unless all do. The others are left out.
        """
        if (written := self._written(states)) is None:
            return None
        placements = self._placements
        if is_active:
            grads = list(compress(grads, is_active))
            placements = list(compress(placements, is_active))
        if self._is_sharded:
            if list(map(shards.placement, grads)) != placements:
                return None
            grads = list(map(shards.local, grads))
        if is_active:
            now = [fingerprinter()((), written), *_fingerprint_each(grads)]
            then = [self._written_fingerprint, *compress(self._grad_fingerprints, is_active)]
        else:
            now, then = [fingerprinter()(tuple(grads), written)], [self._fingerprint]
        return addresses(grads) if all(now) and now == then else None
