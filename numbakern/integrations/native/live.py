"""A model in memory as a family's `Tensors`. The two share every weight."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...models.tensors import Named, Shape, Unsupported
from ...moe.experts import Experts
from ...moe.layer import Int8Experts
from ...quantized.linear import Int8Linear
from ...quantized.low_rank import LowRank
from ...quantized.tensor import QuantizedWeight


class Live(Named):
    def __init__(self) -> None:
        super().__init__({})
        self.sources: list[Tensor] = []  # all that a description is made from
        self.terms: dict[str, LowRank] = {}
        self._shards: dict[str, Any] = {}

    def add(self, name: str, module: nn.Module) -> None:
        """Its own parameters and buffers, and any tensor that has taken the place of one."""
        own = {key: value for key, value in vars(module).items() if isinstance(value, Tensor)}
        own |= module.named_parameters(recurse=False, remove_duplicate=False)
        own |= module.named_buffers(recurse=False, remove_duplicate=False)
        for key, tensor in own.items():
            if tensor.is_meta and hasattr(module, "int8"):  # only the shape of float experts
                continue
            if isinstance(tensor, QuantizedWeight):
                if isinstance(module, Int8Linear):
                    tensor = tensor.replace(activation_dtype=module.activation_dtype)
                elif isinstance(module, nn.Embedding) and tensor.unrounded is not None:
                    tensor = tensor.unrounded
            if not key.endswith(("original_inv_freq", "long_inv_freq")):
                self.left[f"{name}.{key}"] = tensor
                self.sources.append(tensor)

    def add_experts(self, name: str, held: Int8Experts) -> None:
        weights: Any = (
            weight if weight is None else weight.replace(activation_dtype=held.activation_dtype)
            for weight in (getattr(held, key) for key in held.weight_names)
        )
        self.left[name] = Experts._make((*weights, None, None, None, *held.tensors()[6:]))
        self._shards[name] = held.shard

    def dtype(self, *names: str) -> torch.dtype:
        """Of these tensors and of all norms, which must agree."""
        norms = (name for name in self.left if name.endswith("norm.weight"))
        dtypes = {self.left[name].dtype for name in (*names, *norms)}
        if len(dtypes) > 1 or torch.float64 in dtypes:
            raise Unsupported(f"the model is in {' and '.join(sorted(map(str, dtypes)))}")
        return dtypes.pop()

    def term(self, module: str, shape: Shape) -> LowRank | None:
        if not (term := self.terms.pop(module, None)):
            return None
        return term if len(shape) == 3 else LowRank(term.a[0], term.b[0])

    def all_reduce(self, experts: str) -> Callable[[Tensor], Any] | None:
        if (shard := self._shards[experts]) and any(n.startswith(experts) for n in self.terms):
            raise Unsupported("sharded experts have an adapter")
        return shard and shard.leave

    def finish(self) -> None:
        super().finish()
        if self.terms:
            raise Unsupported(f"{min(self.terms)} has an adapter")
