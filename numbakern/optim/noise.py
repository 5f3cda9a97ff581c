"""Which rounding noise a parameter gets: none that another has, and that of its replicas.

Within an optimizer, a parameter's number tells it from the rest. Between optimizers, each group
draws a seed at its first step, from the one that it was given, and keeps it as its `seed`.

A draw must come out the same on every replica and in every repeat of a run, whatever else a process
has done. So it counts no optimizers but *rivals*: those that start training together with this one,
and would get the same noise for a tensor of the same shape.
"""

import hashlib
import itertools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..runtime.tensors import check_storage
from . import options, shards, wrappers
from .options import DRAWN, GIVEN, SEED_BITS, Group
from .state.keys import STEP
from .state.layout import suits_kernel

_PIECE_ELEMENTS = 1 << 18  # since torch widens all that it sums
_SUM_MODULUS = 1 << 48  # so that the sum over ranks cannot overflow


def _hash(*words: object) -> int:
    digest = hashlib.sha256(" ".join(map(str, words)).encode()).digest()
    return int.from_bytes(digest[:7], "little")


def key(seed: int, param: Tensor, number: int, part: int | None) -> int:
    """What the kernel makes a tensor's noise from, together with the step."""
    if seed >> SEED_BITS == DRAWN:
        return _hash(seed, number, list(param.shape), part)
    return _hash(seed, number)


def _sum_of_bits(values: Tensor) -> int:
    if values.numel() <= _PIECE_ELEMENTS:
        return int(values.float().resolve_neg().view(torch.int32).sum())
    return sum(map(_sum_of_bits, values.chunk(2, values.shape.index(max(values.shape)))))


def _checksum(param: Tensor) -> int:
    """Of the whole tensor's values. It is the same in any dtype, layout and number of ranks."""
    total, shard = 0, shards.local(param)
    if suits_kernel(param):
        with suppress(RuntimeError, ValueError):  # no fault until it is stepped
            check_storage("the parameter", shard)
            total = _sum_of_bits(shard.detach()) % _SUM_MODULUS
    sums = {shards.spread(param): torch.tensor(total, device="cpu")}
    return int(shards.sum_over_ranks(sums, None)) % _SUM_MODULUS


def _places(groups: list[Group], shard_group: Any) -> list[list[Hashable]]:
    """For each group, what tells its tensors' noise from other noise of the same seed."""
    if shard_group is not None or any(wrappers.flat(p) for g in groups for p in g["params"]):
        # The ranks have different shapes, but must all save one seed.
        return [[number] for number in range(len(groups))]
    numbers = itertools.count()
    return [[(next(numbers), param.shape) for param in group["params"]] for group in groups]


def _lone_tensor(groups: list[Group], shard_group: Any) -> Tensor | None:
    """The one whose values may go into the seed. Among several, one may be this rank's own while
    the rest have replicas.
    """
    params: list[Tensor] = [param for group in groups for param in group["params"]]
    is_lone = len(params) == 1 and shard_group is None and not wrappers.flat(params[0])
    return params[0] if is_lone else None


def _mark(group: Group) -> int | None:
    """Whether its seed is `GIVEN` or `DRAWN`, if it needs one."""
    return _seed(group) >> SEED_BITS if options.draws_noise(group) else None


def _seed(group: Group) -> int:
    return int(group.get("seed", options.undrawn()))


@dataclass
class _Claim:
    """An optimizer's hold on some noise. It lasts to the end of its second step."""

    time: int
    steps_left: int


_clock = itertools.count()
_claims: WeakValueDictionary[Hashable, _Claim] = WeakValueDictionary()


class Seeder:
    """Draws the seeds of one optimizer."""

    def __init__(self) -> None:
        self._built = next(_clock)
        self.claims: list[_Claim] = []

    def _claim(self, seed: int, places: list[Hashable], steps_left: int) -> None:
        self.claims.append(_Claim(next(_clock), steps_left))
        _claims.update({(seed, place): self.claims[-1] for place in places})

    def _draw(self, given: int, places: list[Hashable], lone: Tensor | None) -> int:
        # An optimizer that stepped before this one was built may be a dropped trial, which each
        # rank collects at another time. Alone, we can count it, for optimizers made on demand.
        since = -1 if lone is not None and not wrappers.has_other_ranks() else self._built

        def is_taken(seed: int) -> bool:
            claims = (_claims.get((seed, place)) for place in places)
            return any(claim and claim.time > since for claim in claims)

        first = options.marked(_hash(given, None if lone is None else _checksum(lone)), DRAWN)
        seed = next(itertools.filterfalse(is_taken, itertools.count(first)))
        self._claim(seed, places, steps_left=2)
        return seed

    @contextmanager
    def drawing(self, groups: list[Group], shard_group: Any) -> Iterator[None]:
        """Give a seed to each group that needs one, and take it back if the block raises."""
        for group in groups:
            options.check(group)
        given = {n: _seed(group) for n, group in enumerate(groups) if _mark(group) == GIVEN}
        held = len(self.claims)
        try:
            if given:
                places, lone = _places(groups, shard_group), _lone_tensor(groups, shard_group)
                for number, seed in given.items():
                    groups[number]["seed"] = self._draw(seed, places[number], lone)
            yield
        except BaseException:
            del self.claims[held:]
            for number, seed in given.items():
                groups[number]["seed"] = seed
            raise

    def end_step(self) -> None:
        for claim in self.claims:
            claim.steps_left -= 1
        self.claims = [claim for claim in self.claims if claim.steps_left]

    def resume(self, groups: list[Group], states: Mapping[Tensor, Any], shard_group: Any) -> None:
        """Hold what the optimizer that saved these held, for rivals that had yet to step."""
        self.claims = []
        for group, places in zip(groups, _places(groups, shard_group), strict=True):
            steps = (states.get(param, {}).get(STEP, 0) for param in group["params"])
            if _mark(group) == DRAWN and max(steps, default=0) <= 1:
                self._claim(_seed(group), places, steps_left=1)
