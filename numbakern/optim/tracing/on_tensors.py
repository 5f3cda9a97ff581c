"""What a formula means, in plain torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...codegen import Formula


class _Functions(dict[str, Callable[..., Tensor]]):
    def __missing__(self, name: str) -> Callable[..., Tensor]:
        return getattr(torch, name)


def _without_denormals(x: Tensor, wanted: Tensor) -> Tensor:
    return torch.where((wanted != 0) & (x.abs() < torch.finfo(x.dtype).tiny), x - x.detach(), x)


FUNCTIONS = _Functions(
    where=lambda condition, a, b: torch.where(condition != 0, a, b),
    multiply_add=lambda a, b, c: a * b + c,
    without_denormals=_without_denormals,
)


def scalar(value: Any) -> Tensor:
    return torch.tensor(float(value), dtype=torch.float64, device="cpu")


def evaluate(
    formula: Formula, arguments: Sequence[Sequence[Any]], like: Tensor | None = None
) -> list[list[Tensor]]:
    """Its groups of results. The maths is in the dtype of `like` and on its device, or float64."""
    dtype, device = (torch.float64, "cpu") if like is None else (like.dtype, like.device)
    values: list[Tensor] = []
    for name, operands, constant in formula.terms:
        if name == "input":
            value = arguments[operands[0]][operands[1]]
        elif name == "constant":
            value = float.fromhex(constant)
        else:
            value = FUNCTIONS[name](*(values[i] for i in operands))
        values.append((value if isinstance(value, Tensor) else scalar(value)).to(device, dtype))
    return [[values[term] for term in group] for group in formula.results]
