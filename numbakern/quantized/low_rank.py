"""A trainable low-rank term beside frozen weights: its tensors, and its phases in a program."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..codegen import FLOAT32, Late, Typed
from ..runtime.program import Program
from ..runtime.tensors import check
from .kernels import low_rank
from .kernels.low_rank import Factor, LowRankJob, Rows
from .kernels.products import Slots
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


class Term(NamedTuple):
    """A checked `LowRank`, as the kernels see it."""

    a: Factor
    b: Factor

    @classmethod
    def of(cls, term: LowRank, addresses: Sequence[Late] | None = None) -> "Term":
        """By default the factors stay where they are now."""
        return cls._make(
            Factor(
                values=address,
                matrix_stride=factor.stride(0) if factor.dim() == 3 else 0,
                row_stride=factor.stride(-2),
                rank=factor.shape[-2],
                width=factor.shape[-1],
            )
            for factor, address in zip(term, addresses or map(Tensor.data_ptr, term), strict=True)
        )

    def half(self, number: int) -> "Term":
        """For the first or the second half of the outputs."""
        width = self.b.width // 2
        return Term(self.a, self.b._replace(values=self.b.values + 4 * number * width, width=width))


def singles(address: Late, stride: int) -> Rows:
    return Rows(Typed(address, FLOAT32), stride)


def add_narrowing(
    program: Program, factor: Factor, slots: Slots, count: int, source: Rows, waits: bool = True
) -> Late:
    """Each of `count` slots' input times the factor's transpose: [count, rank]."""
    thin = program.room(4 * count * factor.rank)
    job = LowRankJob(factor=factor, slots=slots, thin=thin, wide=source)
    program.add(low_rank.narrow_kernel, job, slots.batch_count, waits)
    return thin


def add_widening(
    program: Program, factor: Factor, slots: Slots, thin: Late, out: Rows, waits: bool = True
) -> None:
    """out[slot] += thin[slot] @ factor"""
    job = LowRankJob(factor=factor, slots=slots, thin=thin, wide=out)
    program.add(low_rank.widen_kernel, job, slots.batch_count, waits)


def add_outer(
    program: Program, grad: Factor, slots: Slots, ends: Late, matrices: int, thin: Late, wide: Rows
) -> None:
    """Add to each matrix of `grad` the outer products of its slots' thin and wide rows."""
    job = LowRankJob(factor=grad, slots=slots, thin=thin, wide=wide, ends=ends)
    program.add(low_rank.outer_kernel, job, matrices * -(-grad.width // low_rank.TASK_CHANNELS))
