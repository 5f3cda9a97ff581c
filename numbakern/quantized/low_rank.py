"""A trainable low-rank term beside frozen weights: its tensors, and what the loops are told."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.scratch import Arena, take
from ..runtime.tensors import check
from .kernels import low_rank
from .kernels.low_rank import Factor
from .stored import check_rows

MAX_RANK = 4096


class LowRank(NamedTuple):
    """Adds `x @ a.T @ b` to a layer's result. For experts, each factor is a stack, [E, ...]."""

    a: Tensor  # float32 [rank, in]
    b: Tensor  # float32 [rank, out]


def check_low_rank(name: str, term: LowRank, shape: Sequence[int]) -> None:
    """`shape` is that of the weights: [out, in] or [E, out, in]."""
    *experts, rows, channels = shape
    check(f"{name}.a", term.a, (torch.float32,))
    if term.a.dim() != len(shape) or not 1 <= (rank := term.a.shape[-2]) <= MAX_RANK:
        raise ValueError(
            f"{name}.a has shape {list(term.a.shape)}, but needs {len(shape)} sizes, and a rank "
            f"from 1 to {MAX_RANK}"
        )
    for part, factor, width in zip("ab", term, (channels, rows), strict=True):
        check_rows(f"{name}.{part}", factor, (torch.float32,), (*experts, rank, width))


def factor_of(tensor: Tensor) -> Factor:
    return Factor(
        values=tensor.data_ptr(),
        matrix_stride=tensor.stride(0) if tensor.dim() == 3 else 0,
        row_stride=tensor.stride(-2),
        rank=tensor.shape[-2],
        width=tensor.shape[-1],
    )


NO_FACTOR = Factor(0, 0, 0, 0, 0)


class Term(NamedTuple):
    """A checked `LowRank`, as `add_term` takes it. With no kernels, it does nothing."""

    a: Factor = NO_FACTOR
    b: Factor = NO_FACTOR
    thin: int = 0  # where in scratch `x @ a.T` goes
    narrow: int = 0  # the address of the kernel that puts it there
    widen: int = 0  # and of the one that adds it to the result, through b

    @classmethod
    def of(cls, term: LowRank | None) -> "Term":
        """The factors must stay where they are now."""
        return cls(factor_of(term[0]), factor_of(term[1])) if term else cls()

    def half(self, number: int) -> "Term":
        """For the first or the second half of the outputs."""
        width = self.b.width // 2
        return Term(self.a, self.b._replace(values=self.b.values + 4 * number * width, width=width))

    def planned(self, arena: Arena, slots: int) -> "Term":
        if not self.a.rank:
            return self
        kernels = low_rank.narrow_kernel.address, low_rank.widen_kernel.address
        return Term(self.a, self.b, take(arena, 4 * slots * self.a.rank), *kernels)
