"""Remembering a checked and planned call, for the next one whose tensors look the same.

For one token of a small model, checking and planning afresh would take as long as the kernels.
"""

from collections.abc import Callable, Hashable
from typing import Any

from .fingerprints import fingerprinter
from .threads import threads

MAX_REMEMBERED = 4096  # calls of one operator, at a few KB each: all layers at several shapes


class Prepared:
    """`prepare(inputs, weights, *options)` checks everything and returns `run(*inputs)`, which may
    rely on the layout of all tensors, the addresses of the weights and the number of threads, but
    must hold no tensor.
    """

    def __init__(self, prepare: Callable[..., Callable[..., Any]]) -> None:
        self.prepare = prepare
        self._known: dict[Hashable, Callable[..., Any]] = {}

    def __call__(
        self, inputs: tuple[Any, ...], weights: tuple[Any, ...], *options: Hashable
    ) -> Any:
        key = fingerprinter()(inputs, weights), threads(), options
        try:
            run = self._known.get(key)
        except TypeError:  # an option that cannot be hashed: prepare will say which
            run = None
        if run is None:
            run = self.prepare(inputs, weights, *options)
            if len(self._known) >= MAX_REMEMBERED:
                self._known.clear()
            if key[0]:
                self._known[key] = run
        return run(*inputs)
