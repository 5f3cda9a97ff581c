"""Low-rank terms on a layer's experts: as an operator takes them, and as the loops do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..quantized.low_rank import LowRank, Term, check_low_rank
from ..runtime.scratch import Arena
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

    w1: Term
    w2: Term
    w3: Term

    @classmethod
    def of(cls, adapters: Adapters, is_gated: bool) -> "Terms":
        first, last = map(Term.of, adapters)
        return cls(first.half(0), last, first.half(1)) if is_gated else cls(first, last, Term())

    @property
    def rank(self) -> int:
        """Of all together."""
        return sum(term.a.rank for term in self)

    def planned(self, arena: Arena, slots: int) -> "Terms":
        """If w1's and w3's have the same `a`, the second reads what the first has narrowed."""
        w1, w2 = self.w1.planned(arena, slots), self.w2.planned(arena, slots)
        if self.w3.a == self.w1.a:
            return Terms(w1, w2, w1._replace(b=self.w3.b, narrow=0))
        return Terms(w1, w2, self.w3.planned(arena, slots))
