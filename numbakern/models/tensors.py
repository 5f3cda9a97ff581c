"""A model's tensors by name, which is all that a family knows of where they come from."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..moe.experts import Experts
from ..quantized.low_rank import LowRank
from ..quantized.tensor import QuantizedWeight

Shape = tuple[int, ...]
# Embeddings beside the usual one. Like it, they are large, and are read where they lie.
TABLES = ("embed_tokens_per_layer.weight", "ngram_embedding.weight")


class Unsupported(Exception):
    """Carries the reason why a model or a call goes through the model's own modules."""


class Stacks(NamedTuple):
    """The sizes of a layer's experts, and how transformers lays out their float weights."""

    experts: int
    inner: int
    dim: int
    has_bias: bool = False
    is_gated: bool = True
    is_transposed: bool = False  # [in, out]
    is_interleaved: bool = False  # gate and up rows alternate

    @property
    def halves(self) -> tuple[slice, ...]:
        """The rows of gate and of up, in the weight that has both."""
        if not self.is_gated:
            return (slice(None),)
        if self.is_interleaved:
            return slice(0, None, 2), slice(1, None, 2)
        return slice(self.inner), slice(self.inner, None)


class Tensors:
    """A tensor is taken once. One that is missing, or has another shape, raises ValueError."""

    def has(self, name: str) -> bool:
        raise NotImplementedError

    def floats(self, name: str, shape: Shape) -> Tensor:
        """A plain tensor that may be written to, such as a norm's."""
        raise NotImplementedError

    def matrix(self, name: str, shape: Shape) -> Tensor:
        """The weight of a linear layer or an embedding, where it lies."""
        raise NotImplementedError

    def experts(self, name: str, stacks: Stacks) -> Experts:
        """As `QuantizedWeight`s, [E, out, in]."""
        raise NotImplementedError

    def finish(self) -> None:
        """Raise if any tensor has not been taken."""
        raise NotImplementedError

    def integers(self, name: str, shape: Shape) -> Tensor:
        raise NotImplementedError

    def pieces(self, name: str, shape: Shape) -> list[Tensor]:
        """Instead of the `matrix`, those that a file has cut it into, if it has."""
        return []

    def term(self, module: str, shape: Shape) -> LowRank | None:
        """An adapter's. Those of experts are under NAME.gate_up_proj and NAME.down_proj."""
        return None

    def all_reduce(self, experts: str) -> Callable[[Tensor], Any] | None:
        """What sums the ranks' results, if this rank has only a slice of these experts."""
        return None


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + f" (and {len(names) - 3} more)" * (len(names) > 3)


class Named(Tensors):
    """Tensors that are at hand. They are given out as they are, not copied."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.left = dict(tensors)

    def _take(self, name: str, kind: type) -> Any:
        if not isinstance(self.left.get(name), kind):
            raise ValueError(f"{name} is missing; fetch or save the model again")
        return self.left.pop(name)

    def _check(self, name: str, tensor: Tensor | None, shape: Shape | None) -> Any:
        found, wanted = (s and list(s) for s in (None if tensor is None else tensor.shape, shape))
        if found != wanted:
            raise ValueError(
                f"{name} is {found or 'absent'}, but {wanted or 'absent'} by the config; correct "
                "the config, or fetch the model again"
            )
        return tensor

    def has(self, name: str) -> bool:
        return name in self.left

    def matrix(self, name: str, shape: Shape) -> Tensor:
        return self._check(name, self._take(name, Tensor), shape)

    floats = integers = matrix

    def experts(self, name: str, stacks: Stacks) -> Experts:
        given, (count, inner, dim) = self._take(name, Experts), stacks[:3]
        inner, weights = given.w1.shape[1] if self.all_reduce(name) else inner, []
        for i, shape in enumerate(((count, inner, dim), (count, dim, inner), (count, inner, dim))):
            weight = self._check(f"{name}.w{i + 1}", given[i], shape)
            is_plain = not isinstance(weight, QuantizedWeight)
            weights.append(QuantizedWeight("int8", weight, given[3 + i]) if is_plain else weight)
        self._check(f"{name}.bias1", given.bias1, (count, inner) if stacks.has_bias else None)
        return Experts(weights[0], weights[1], weights[2], None, None, None, *given[6:])

    def finish(self) -> None:
        if self.left:
            raise Unsupported(f"the decoder has no place for {some(sorted(self.left))}")
