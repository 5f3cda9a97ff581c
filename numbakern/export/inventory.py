"""A model's tensors and an adapter's terms, found by watching its family describe it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..models import families
from ..models.adapter import Terms
from ..models.tensors import Shape, Stacks, Tensors
from ..moe.experts import Experts
from ..quantized.low_rank import LowRank


class Inventory(Tensors):
    """Raises what loading would, for a tensor of either that is missing or left over."""

    def __init__(
        self, config: Mapping[str, Any], tensors: Tensors, adapter: Terms | None = None
    ) -> None:
        self._tensors, self._adapter = tensors, adapter
        self.small: dict[str, Tensor] = {}
        self.constants: dict[str, Tensor] = {}
        self.matrices: dict[str, Tensor] = {}
        self.stacks: dict[str, Experts] = {}
        self.terms: dict[str, LowRank] = {}
        self.description = families.describe(config, self, torch.float32)

    def has(self, name: str) -> bool:
        return self._tensors.has(name)

    def floats(self, name: str, shape: Shape) -> Tensor:
        return self.small.setdefault(name, self._tensors.floats(name, shape).float())

    def integers(self, name: str, shape: Shape) -> Tensor:
        return self.constants.setdefault(name, self._tensors.integers(name, shape))

    def matrix(self, name: str, shape: Shape) -> Tensor:
        return self.matrices.setdefault(name, self._tensors.matrix(name, shape))

    def pieces(self, name: str, shape: Shape) -> list[Tensor]:
        return self._tensors.pieces(name, shape)

    def experts(self, name: str, stacks: Stacks) -> Experts:
        return self.stacks.setdefault(name, self._tensors.experts(name, stacks))

    def term(self, module: str, shape: Shape) -> None:
        """It keeps those that do anything, and the description gets none."""
        if self._adapter and (term := self._adapter.term(module, shape)) and term.b.any():
            self.terms[module] = term

    def finish(self) -> None:
        self._tensors.finish()
        if self._adapter:
            self._adapter.finish()
