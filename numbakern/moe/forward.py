"""Launching the experts' forward pass, a chunk of tokens at a time."""

from ctypes import c_int64
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from ..quantized.packing import Packing, choose_packing
from ..quantized.products import PRODUCT_BYTES, most_products
from ..quantized.projection import multiplier
from ..runtime import scratch
from ..runtime.tensors import contiguous, tagged
from .activations import ACTIVATIONS, activate_kernel
from .experts import Experts, bad_index, describe
from .kernels import ExpertsJob, Sizes, Workspace, combine, experts_kernel

_SAMPLE = 1024  # tokens: enough that the workspace's fixed part hardly counts towards each


@lru_cache(maxsize=256)
def _layout(tokens: int, chosen: int, shape: torch.Size, packing: Packing) -> tuple[Sizes, list[int]]:
    """The sizes of a chunk, and where each part of its workspace starts; last, where it ends."""
    experts, inner, dim = shape
    slots, x_stride, hidden_stride = tokens * chosen, packing.row_bytes(dim), packing.row_bytes(inner)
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


def forward(
    x: Tensor,
    indices: Tensor,
    weights: Tensor,
    experts: Experts,
    activation: str,
    limit: float,
    int8: bool,
    out_dtype: torch.dtype,
) -> Tensor:
    matrices = describe(x, indices, weights, experts)
    shape, chosen = experts.w1.shape, indices.shape[-1]
    out, dim = x.new_empty(x.shape, dtype=out_dtype), shape[2]
    tokens = x.numel() // dim
    if not tokens:
        return out
    x, ids, weights = contiguous(x), contiguous(indices.long()), contiguous(weights)
    packing = choose_packing(x.itemsize, int8)
    options = (limit, activate_kernel(ACTIVATIONS[activation]).address, combine.address)
    size = scratch.chunk_size(tokens, _layout(_SAMPLE, chosen, shape, packing)[1][-1] // _SAMPLE)
    memory = scratch.borrow(_layout(size, chosen, shape, packing)[1][-1])
    for first in range(0, tokens, size):
        sizes, offsets = _layout(min(size, tokens - first), chosen, shape, packing)
        experts_kernel(
            ExpertsJob(
                tagged(x, first * dim),
                ids.data_ptr() + 8 * first * chosen,
                tagged(weights, first * chosen),
                tagged(out, first * dim),
                *matrices,
                *options,
                sizes,
                Workspace._make([memory.address + offset for offset in offsets[:-1]]),
                multiplier(packing),
            )
        )
        if (choice := c_int64.from_address(memory.address).value) >= 0:
            raise bad_index(indices, first * chosen + choice, shape[0])
    scratch.give_back(memory)
    return out
