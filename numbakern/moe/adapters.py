"""Low-rank terms on a layer's experts: as an operator takes them, and as a program does."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..codegen import Late
from ..quantized.low_rank import LowRank, Term, check_low_rank
from .experts import Projections


class Adapters(NamedTuple):
    first: LowRank | None = None  # whose outputs are W1's, and then W3's
    last: LowRank | None = None  # beside W2

    @classmethod
    def of(cls, factors: Sequence[Any]) -> "Adapters":
        """The inverse of `factors`, for which nothing also stands for no adapters."""
        pairs = zip(factors[::2], factors[1::2], strict=True)
        return cls(*(None if a is None and b is None else LowRank(a, b) for a, b in pairs))

    def factors(self) -> tuple[Tensor | None, ...]:
        return (*(self.first or (None, None)), *(self.last or (None, None)))

    def check(self, w: Projections) -> None:
        experts, inner, dim = w.shape
        shapes = (experts, len(w.first) * inner, dim), (experts, dim, inner)
        for name, term, shape in zip(self._fields, self, shapes, strict=True):
            if term:
                check_low_rank(f"the {name} adapter", term, shape)


FACTORS = 4  # in `Adapters`


class Terms(NamedTuple):
    """For each of `Projections`."""

    w1: Term | None = None
    w2: Term | None = None
    w3: Term | None = None

    @classmethod
    def of(cls, adapters: Adapters, w: Projections, addresses: Sequence[Late]) -> "Terms":
        """With an address for each of the adapters' `factors`."""
        first = Term.of(adapters.first, addresses[:2]) if adapters.first else None
        last = Term.of(adapters.last, addresses[2:]) if adapters.last else None
        return cls(first.half(0), last, first.half(1)) if first and w.w3 else cls(first, last)

    @property
    def rank(self) -> int:
        """Of all together."""
        return sum(term.a.rank for term in self if term)


def addresses(factors: Sequence[Tensor | None]) -> list[int]:
    return [0 if factor is None else factor.data_ptr() for factor in factors]
