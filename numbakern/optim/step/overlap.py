"""Finding parameters that share memory, which threads must not update at the same time."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ...runtime.tensors import span
from .members import KernelWork


def _extent(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span(tensor) * tensor.itemsize


class Written:
    """The memory that a step writes: parameters and state."""

    def __init__(self, works: Sequence[KernelWork]) -> None:
        written = [
            (*_extent(t), i) for i, w in enumerate(works) for t in (w.param, *w.state.values())
        ]
        table = np.array(sorted(row for row in written if row[0] < row[1]), np.int64).reshape(-1, 3)
        self._starts, self._ends, self._owners = (
            np.ascontiguousarray(column) for column in table.T
        )
        self._reach = np.concatenate([[0], np.maximum.accumulate(self._ends)])  # of the first n

    def touches(self, starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return (self._reach[self._starts.searchsorted(starts + sizes)] > starts) & (sizes > 0)

    def shared(self, works: Sequence[KernelWork]) -> set[int]:
        """Those of `works` that write what another tensor of the step reads or writes."""
        clashes = self._starts < self._reach[:-1]  # with an earlier one
        clashes[:-1] |= self._ends[:-1] > self._starts[1:]  # or with the next
        owners = set(self._owners[clashes].tolist())
        is_read = [w.member.param.grad is not None and not w.grad.is_sparse for w in works]
        read = [_extent(w.grad) if r else (0, 0) for w, r in zip(works, is_read, strict=True)]
        grads = np.array(read, np.int64).reshape(-1, 2)
        for reader in self.touches(grads[:, 0], grads[:, 1] - grads[:, 0]).nonzero()[0].tolist():
            start, end = grads[reader]
            owners |= {reader, *self._owners[(self._starts < end) & (self._ends > start)].tolist()}
        return owners
