"""Telling whether two descriptions of the same tensors compute the same."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..quantized.tensor import QuantizedWeight


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        is_weight = isinstance(first, QuantizedWeight) or first.dim() > 1
        return first.shape == second.shape and (is_weight or torch.allclose(first, second, 1e-5, 0))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-6)
    return type(first) is type(second) and not isinstance(first, tuple) and first == second


def differences(first: Any, second: Any, path: str = "") -> Iterator[str]:
    """The paths of the fields that differ, such as "blocks[2].body.window"."""
    if not (isinstance(first, tuple) and type(first) is type(second) and len(first) == len(second)):
        yield from [] if _are_alike(first, second) else [path.lstrip(".")]
        return
    steps = [f".{name}" for name in getattr(first, "_fields", ())]
    for number, pair in enumerate(zip(first, second, strict=True)):
        step = steps[number] if steps else f"[{number}]"
        # It is set, but idle, where there are no long frequencies.
        if step != ".long_after" or isinstance(first[number - 1], Tensor):
            yield from differences(*pair, path + step)
