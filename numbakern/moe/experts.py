"""A layer's expert weights: checked, and described to the kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quantized.products import Matrices
from ..quantized.weights import MAX_CHANNELS, matrices
from ..runtime.tensors import FLOAT_DTYPES, check

MAX_EXPERTS = 4096  # a few tokens' router logits fit the stack
_NO_MATRICES = Matrices(0, 0, 0, 0, 0, 0, 0)


class Experts(NamedTuple):
    w1: Tensor  # int8 [E, I, D]
    w2: Tensor  # int8 [E, D, I]
    w3: Tensor | None  # int8 [E, I, D]
    scales1: Tensor  # [E, I]
    scales2: Tensor  # [E, D]
    scales3: Tensor | None
    bias1: Tensor | None = None
    bias2: Tensor | None = None
    bias3: Tensor | None = None


def check_shapes(x: Tensor, indices: Tensor, weights: Tensor, w1: Tensor) -> None:
    """The checks that need no memory, so that tracing makes them too."""
    if w1.dim() != 3 or 0 in w1.shape:
        raise ValueError(f"w1 has shape {list(w1.shape)}, but must be [experts, inner, dim]")
    experts, inner, dim = w1.shape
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


def describe(x: Tensor, indices: Tensor, weights: Tensor, experts: Experts) -> tuple[Any, ...]:
    """Check a call's tensors, and return the `Matrices` of W1, W2 and W3."""
    w1, w2, w3, scales1, scales2, scales3, bias1, bias2, bias3 = experts
    check("x", x, FLOAT_DTYPES)
    check("expert_indices", indices, (torch.int64, torch.int32))
    check("expert_weights", weights, FLOAT_DTYPES)
    if not isinstance(w1, Tensor):
        check("w1", w1, (torch.int8,))
    check_shapes(x, indices, weights, w1)
    count, inner, dim = shape = w1.shape
    first = matrices(("w1", "scales1", "bias1"), w1, scales1, bias1, shape)
    second = matrices(("w2", "scales2", "bias2"), w2, scales2, bias2, (count, dim, inner))
    if w3 is None and scales3 is None and bias3 is None:
        return first, second, _NO_MATRICES
    if w3 is None or scales3 is None:
        raise ValueError("pass both w3 and scales3, or for experts with no gate neither, nor bias3")
    return first, second, matrices(("w3", "scales3", "bias3"), w3, scales3, bias3, shape)


def bad_index(indices: Tensor, choice: int, experts: int) -> IndexError:
    place = [int(i) for i in torch.unravel_index(torch.tensor(choice), indices.shape)]
    index = int(indices[tuple(place)])
    return IndexError(f"expert_indices{place} is {index}, but the layer has {experts} experts")


def check_indices(indices: Tensor, experts: int) -> None:
    check("expert_indices", indices, (torch.int64, torch.int32))
    if (outside := (indices < -experts) | (indices >= experts)).any():
        raise bad_index(indices, int(outside.flatten().nonzero()[0]), experts)
