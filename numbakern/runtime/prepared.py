"""Remembering a checked and planned call, for the next one whose tensors look the same.

A layer's weights push Python out of the cache, so each line between two kernels runs cold: for one
token of a small model, checking and planning afresh would take half as long as the kernels.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, UntypedStorage
from torch._C._dynamo.guards import TensorGuards

from .tensors import span
from .threads import threads

MAX_REMEMBERED = 4096  # calls of one operator, at a few KB each: all layers at several shapes


def look_alike(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """One quick test that tensors have the type, device, layout, negation bit, dtype, sizes and
    strides that these have now. It keeps none of them alive.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def storage_sizes(tensors: Sequence[Tensor]) -> list[int]:
    return list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors)))


class _Remembered(NamedTuple):
    run: Callable[..., Any]
    is_alike: Callable[..., bool]
    input_extents: list[tuple[int, int]]  # elements, and the size of one
    weight_storages: list[int]


class Prepared:
    """`prepare(inputs, weights, *options)` checks everything and returns `run(*inputs)`, which may
    rely on the layout of all tensors, the addresses of the weights and the number of threads, but
    must hold no tensor.
    """

    def __init__(self, prepare: Callable[..., Callable[..., Any]]) -> None:
        self.prepare = prepare
        self._known: dict[Hashable, _Remembered] = {}

    def __call__(
        self, inputs: tuple[Tensor, ...], weights: tuple[Any, ...], *options: Hashable
    ) -> Any:
        present = [weight for weight in weights if weight is not None]
        try:
            addresses = [None if weight is None else weight.data_ptr() for weight in weights]
            key = (inputs[0].shape, inputs[-1].shape, threads(), *addresses, *options)
            known = self._known.get(key)
        except (AttributeError, RuntimeError, TypeError):  # not dense tensors: prepare will say so
            return self.prepare(inputs, weights, *options)(*inputs)
        if (
            known
            and known.is_alike(*inputs, *present)
            and storage_sizes(present) == known.weight_storages
        ):
            for tensor, (elements, size) in zip(inputs, known.input_extents, strict=True):
                if (tensor.storage_offset() + elements) * size > tensor.untyped_storage().nbytes():
                    break
            else:
                return known.run(*inputs)

        run = self.prepare(inputs, weights, *options)
        if len(self._known) >= MAX_REMEMBERED:
            self._known.clear()
        extents = [(span(tensor), tensor.itemsize) for tensor in inputs]
        self._known[key] = _Remembered(
            run, look_alike([*inputs, *present]), extents, storage_sizes(present)
        )
        return run(*inputs)
