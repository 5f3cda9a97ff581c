"""Launching the experts' forward pass, a chunk of tokens at a time."""

from collections.abc import Callable
from functools import lru_cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..quantized.packing import Packing, choose_packing
from ..quantized.products import MAX_TOKENS, PRODUCT_BYTES, most_products
from ..quantized.projection import multiplier
from ..runtime import scratch
from ..runtime.prepared import Prepared
from ..runtime.tensors import FLOAT_DTYPES, contiguous, tagged
from .activations import ACTIVATIONS, activate_kernel, check_activation
from .experts import Experts, bad_index, describe
from .kernels import ExpertsJob, Sizes, Workspace, combine, experts_kernel

_SAMPLE = 1024  # tokens: enough that the workspace's fixed part hardly counts towards each


def _layout(
    tokens: int, chosen: int, shape: torch.Size, packing: Packing
) -> tuple[Sizes, list[int]]:
    """The sizes of a chunk, and where each part of its workspace starts; last, where it ends."""
    experts, inner, dim = shape
    slots, x_stride, hidden_stride = (
        tokens * chosen,
        packing.row_bytes(dim),
        packing.row_bytes(inner),
    )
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


@Prepared
def forward(
    inputs: tuple[Tensor, Tensor, Tensor],
    tensors: tuple[Any, ...],
    activation: str,
    limit: float | None,
    int8: bool,
    out_dtype: torch.dtype,
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    (x, indices, weights), experts = inputs, Experts(*tensors)
    matrices = describe(x, indices, weights, experts)
    if out_dtype not in FLOAT_DTYPES:
        raise TypeError(f"out_dtype is {out_dtype}; use one of {FLOAT_DTYPES}")
    limit, packing = check_activation(activation, limit), choose_packing(x.itemsize, int8)
    kernels = activate_kernel(ACTIVATIONS[activation]).address, combine.address
    out_shape, shape, chosen, dim = x.shape, experts.w1.shape, indices.shape[-1], x.shape[-1]
    per_token = _layout(_SAMPLE, chosen, shape, packing)[1][-1] // _SAMPLE
    parts = scratch.chunks(x.numel() // dim, per_token, enough=MAX_TOKENS * shape[0] // chosen + 1)
    scratch_bytes = _layout(parts[0][1] if parts else 0, chosen, shape, packing)[1][-1]
    is_ready = indices.dtype is torch.int64 and all(
        contiguous(tensor) is tensor for tensor in inputs
    )

    @lru_cache(maxsize=4)
    def launcher(tokens: int, address: int) -> Callable[..., None]:
        sizes, offsets = _layout(tokens, chosen, shape, packing)
        work = Workspace._make([address + offset for offset in offsets[:-1]])
        job = ExpertsJob._make(
            (0, 0, 0, 0, *matrices, limit, *kernels, sizes, work, multiplier(packing))
        )
        return experts_kernel.bind(job, open_fields=4)

    def run(x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        if not is_ready:
            x, indices, weights = contiguous(x), contiguous(indices.long()), contiguous(weights)
        out, memory = x.new_empty(out_shape, dtype=out_dtype), scratch.borrow(scratch_bytes)
        for first, tokens in parts:
            launcher(tokens, memory.address)(
                tagged(x, first * dim),
                indices.data_ptr() + 8 * first * chosen,
                tagged(weights, first * chosen),
                tagged(out, first * dim),
            )
            if (choice := memory.first_word[0]) >= 0:
                raise bad_index(indices, first * chosen + choice, shape[0])
        scratch.give_back(memory)
        return out

    return run
