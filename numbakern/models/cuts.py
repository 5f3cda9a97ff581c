"""Which rows of a fused matrix belong to each of its parts."""

from itertools import accumulate

import torch
from torch import Tensor

Cut = tuple[range, ...]


def cuts(*sizes: int, repeats: int = 1) -> list[Cut]:
    """Of parts with so many rows that follow each other, and do so again for each of `repeats`.

    >>> cuts(2, 1, repeats=2)
    [(range(0, 2), range(3, 5)), (range(2, 3), range(5, 6))]
    """
    starts = range(0, repeats * sum(sizes), sum(sizes))
    ends = zip(sizes, accumulate(sizes), strict=True)
    return [tuple(range(at + end - size, at + end) for at in starts) for size, end in ends]


def rows_in(cut: Cut) -> Tensor:
    return torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in cut])
