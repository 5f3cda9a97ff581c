"""Launching the experts' forward pass, a chunk of tokens at a time."""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..quantized.packing import Packing, choose_packing
from ..quantized.products import MAX_TOKENS, PRODUCT_BYTES, most_products
from ..quantized.projection import multiplier
from ..runtime import scratch
from ..runtime.prepared import Prepared
from ..runtime.tensors import FLOAT_DTYPES, contiguous, tagged, tagged_address
from .activations import ACTIVATIONS, activate_kernel, check_activation
from .experts import Experts, bad_index, describe
from .kernels import ExpertsJob, Sizes, Workspace, combine, experts_kernel
from .routing import empty_routes, plan_routing

_SAMPLE = 1024  # tokens: enough that the workspace's fixed part hardly counts towards each


def _layout(
    tokens: int, chosen: int, shape: torch.Size, packing: Packing
) -> tuple[Sizes, list[int]]:
    """The sizes of a chunk, and where each part of its workspace starts; last, where it ends."""
    experts, inner, dim = shape
    slots = tokens * chosen
    x_stride = packing.row_bytes(dim)
    hidden_stride = packing.row_bytes(inner)
    parts = Workspace(
        bad_choice=8,
        starts=8 * (experts + 2),
        slots=8 * slots,
        x_rows=8 * slots,
        hidden_rows=8 * slots,
        products=2 * most_products(slots, experts) * PRODUCT_BYTES,
        packed_x=tokens * x_stride,
        packed_hidden=slots * hidden_stride,
        floats=4 * slots * max(2 * inner, dim),
    )
    sizes = Sizes(tokens, chosen, experts, dim, inner, x_stride, hidden_stride)
    return sizes, list(accumulate(map(scratch.aligned, parts), initial=0))


class _BadChoiceError(Exception):
    """Carries the place, among all tokens' choices, of an expert that does not exist."""


class Options(NamedTuple):
    activation: str
    limit: float | None
    int8: bool
    out_dtype: torch.dtype


def _plan(
    inputs: Sequence[Tensor], experts: Experts, options: Options
) -> Callable[[Tensor, int, int], Tensor]:
    """Check a call. Returns a function of a contiguous x, and of the addresses of its int64
    indices and its tagged weights.
    """
    (x, indices, weights), (activation, limit, int8, out_dtype) = inputs, options
    matrices = describe(x, indices, weights, experts)
    if out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; use one of {FLOAT_DTYPES}")
    limit, packing = check_activation(activation, limit), choose_packing(x.itemsize, int8)
    kernels = activate_kernel(ACTIVATIONS[activation]).address, combine.address
    out_shape, shape, chosen, dim = tuple(x.shape), experts.w1.shape, indices.shape[-1], x.shape[-1]
    per_token = _layout(_SAMPLE, chosen, shape, packing)[1][-1] // _SAMPLE
    parts = scratch.chunks(x.numel() // dim, per_token, enough=MAX_TOKENS * shape[0] // chosen + 1)
    scratch_bytes = _layout(parts[0][1] if parts else 0, chosen, shape, packing)[1][-1]

    @lru_cache(maxsize=4)
    def launcher(tokens: int, address: int) -> Callable[..., None]:
        sizes, offsets = _layout(tokens, chosen, shape, packing)
        work = Workspace._make([address + offset for offset in offsets[:-1]])
        job = ExpertsJob._make(
            (0, 0, 0, 0, 0, *matrices, limit, *kernels, sizes, work, multiplier(packing))
        )
        return experts_kernel.bind(job, open_fields=5)

    def experts_at(x: Tensor, indices: int, weights: int) -> Tensor:
        out, memory = x.new_empty(*out_shape, dtype=out_dtype), scratch.borrow(scratch_bytes)
        for first, tokens in parts:
            launcher(tokens, memory.address)(tagged(x), indices, weights, tagged(out), first)
            if (choice := memory.first_word[0]) >= 0:
                raise _BadChoiceError(first * chosen + choice)
        scratch.give_back(memory)
        return out

    return experts_at


@Prepared
def forward(inputs: Any, tensors: Any, *options: Any) -> Callable[..., Tensor]:
    """The experts alone, for x, indices and weights."""
    experts_at = _plan(inputs, Experts(*tensors), Options(*options))
    count = len(tensors[0])
    is_ready = inputs[1].dtype is torch.int64 and all(contiguous(t) is t for t in inputs)

    def run(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        if not is_ready:
            x, indices, weights = contiguous(x), contiguous(indices.long()), contiguous(weights)
        try:
            return experts_at(x, indices.data_ptr(), tagged(weights))
        except _BadChoiceError as error:
            raise bad_index(indices, error.args[0], count) from None

    return run


@Prepared
def route_and_forward(
    inputs: tuple[Tensor], tensors: Any, chosen: int, renormalize: bool, *options: Any
) -> Callable[[Tensor], Tensor]:
    """A whole layer behind one check, and with no tensors for its routes, since both would show in
    a small layer's time. `tensors` are the gate's weight and scales, and then the experts'.
    """
    (x,), (gate, scales, *rest) = inputs, tensors
    route = plan_routing(x, gate, scales, chosen, renormalize)
    routes = empty_routes(x, gate, chosen)
    experts_at = _plan((x, *routes), Experts(*rest), Options._make((*options, x.dtype)))
    if len(gate) > len(rest[0]):
        raise IndexError(
            f"gate chooses among {len(gate)} experts, but the layer has {len(rest[0])}"
        )
    slots, is_ready = routes[0].numel(), contiguous(x) is x

    def run(x: Tensor) -> Tensor:
        x, room = x if is_ready else contiguous(x), array("q", bytes(16 * slots))
        indices = room.buffer_info()[0]
        weights = indices + 8 * slots
        route(x.data_ptr(), indices, weights)
        return experts_at(x, indices, tagged_address(weights, torch.float32))

    return run
