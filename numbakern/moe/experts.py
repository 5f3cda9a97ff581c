"""A layer's expert weights, as a module holds them, as an operator takes them, and checked."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quantized.stored import MAX_CHANNELS, Stored, check_stored, format_named
from ..quantized.tensor import QuantizedWeight
from ..runtime.tensors import FLOAT_DTYPES, check

MAX_EXPERTS = 4096
ALL_INT8 = "int8 int8 int8"


class Experts(NamedTuple):
    """A weight may also be a `QuantizedWeight`, whose scales are then None."""

    w1: Tensor  # int8 [E, I, D]
    w2: Tensor  # int8 [E, D, I]
    w3: Tensor | None  # int8 [E, I, D]
    scales1: Tensor | None  # [E, I]
    scales2: Tensor | None  # [E, D]
    scales3: Tensor | None
    bias1: Tensor | None = None
    bias2: Tensor | None = None
    bias3: Tensor | None = None


class Projections(NamedTuple):
    w1: Stored
    w2: Stored
    w3: Stored | None

    @property
    def shape(self) -> tuple[int, ...]:
        """E, I and D."""
        return self.w1.shape

    @property
    def first(self) -> list[Stored]:
        return [self.w1, self.w3] if self.w3 else [self.w1]


def flatten(experts: Experts) -> tuple[tuple[Any, ...], str]:
    """Plain tensors in the order of `Experts`, and the names of the three formats.

    Where experts lie apart, the first one's tensors stand there, and the others follow at the end.
    """
    if QuantizedWeight not in map(type, experts[:3]):
        return experts, ALL_INT8
    tensors, formats, others = list(experts), ["int8"] * 3, []
    for i, weight in enumerate(experts[:3]):
        if isinstance(weight, QuantizedWeight):
            scales = experts[3 + i]
            if weight.is_transposed or (scales is not None and scales is not weight.scales0):
                raise ValueError(
                    f"w{i + 1} is quantised; pass it as stored, with None for its scales"
                )
            format, codes, own, _ = weight.stored
            tensors[i], tensors[3 + i], formats[i] = codes[0], own[0], format.name
            others += [part for part in (*codes[1:], *own[1:]) if part is not None]
    return (*tensors, *others), " ".join(formats)


def unflatten(tensors: Sequence[Any], formats: str) -> Projections:
    w, others = tensors[:9], tensors[9:]
    is_apart = [bool(others) and codes is not None and codes.dim() == 2 for codes in w[:3]]
    lists = sum(1 + (w[3 + i] is not None) for i in range(3) if is_apart[i])
    count, rest = len(others) // max(lists, 1), iter(others)

    def stored(i: int, format: str) -> Any:
        if w[i] is None:
            return None
        more = count if is_apart[i] else 0
        codes = (w[i], *islice(rest, more))
        scales = (None,) * len(codes) if w[3 + i] is None else (w[3 + i], *islice(rest, more))
        return Stored(format_named(format), codes, scales, w[6 + i])

    return Projections(*map(stored, range(3), formats.split()))


def check_shapes(x: Tensor, indices: Tensor, weights: Tensor, w1_shape: Sequence[int]) -> None:
    """The checks that need no memory, so that tracing makes them too."""
    if len(w1_shape) != 3 or 0 in w1_shape:
        raise ValueError(f"w1 has shape {list(w1_shape)}, but must be [experts, inner, dim]")
    experts, inner, dim = w1_shape
    if x.dim() == 0 or x.shape[-1] != dim:
        raise ValueError(f"x has shape {list(x.shape)}, but its last size must be {dim}")
    shape = indices.shape
    if len(shape) != x.dim() or shape[:-1] != x.shape[:-1] or shape[-1] == 0:
        raise ValueError(
            f"expert_indices has shape {list(shape)}, but must be {list(x.shape[:-1])} like x, "
            "followed by at least one expert for each token"
        )
    if weights.shape != shape:
        raise ValueError(
            f"expert_weights has shape {list(weights.shape)}, but expert_indices has {list(shape)}"
        )
    check_limits(experts, inner, dim, shape[-1])


def check_limits(experts: int, inner: int, dim: int, chosen: int) -> None:
    if experts > MAX_EXPERTS or chosen * max(dim, inner) > MAX_CHANNELS:
        raise ValueError(
            f"{experts} experts of {dim} x {inner}, {chosen} for each token, is past the limits: "
            f"{MAX_EXPERTS} experts, and {MAX_CHANNELS} for either width times those of a token"
        )


def checked(
    x: Tensor, indices: Tensor, weights: Tensor, tensors: Sequence[Any], formats: str
) -> Projections:
    """Check a call's inputs and its flattened experts."""
    check("x", x, FLOAT_DTYPES)
    check("expert_indices", indices, (torch.int64, torch.int32))
    check("expert_weights", weights, FLOAT_DTYPES)
    given = Experts(*tensors[:9])
    for name in ("w1", "w2"):
        if not isinstance(getattr(given, name), Tensor):
            check(name, getattr(given, name), ())
    if given.w3 is None and (given.scales3 is not None or given.bias3 is not None):
        raise ValueError("pass both w3 and scales3, or for experts with no gate neither, nor bias3")
    w = unflatten(tensors, formats)
    check_shapes(x, indices, weights, w.shape)
    count, inner, dim = w.shape
    for n, stored, shape in zip("123", w, (w.shape, (count, dim, inner), w.shape), strict=True):
        if stored:
            check_stored((f"w{n}", f"scales{n}", f"bias{n}"), stored, shape)
    return w


def bad_index(indices: Tensor, choice: int, experts: int) -> IndexError:
    place = [int(i) for i in torch.unravel_index(torch.tensor(choice), indices.shape)]
    index = int(indices[tuple(place)])
    return IndexError(f"expert_indices{place} is {index}, but the layer has {experts} experts")


def check_indices(indices: Tensor, experts: int) -> None:
    check("expert_indices", indices, (torch.int64, torch.int32))
    if (outside := (indices < -experts) | (indices >= experts)).any():
        raise bad_index(indices, int(outside.flatten().nonzero()[0]), experts)
