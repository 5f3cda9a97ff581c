"""The two kernels over numpy arrays, as `@njit(parallel=True, fastmath=True)` functions.

Your own `@njit` code can call them. A CPU tensor's view, `np.from_dlpack(tensor.detach())`, copies
nothing. They run on Numba's threads, and so start its threading layer.

The maths is in the rule and the micro-kernels that the rest of numbakern uses. Those are compiled
without fast-math, so NaN and inf travel as in IEEE 754, and the bits are those of the torch API.
"""

import numpy as np
import torch
from numba import njit, prange

from .codegen import cached
from .moe import on_arrays as moe
from .optim import on_arrays as optim
from .optim.on_arrays import TASK, WIDTH, adam_constants, adam_update, read, write
from .quantized import weights

__all__ = ["adam_step", "moe_feed_forward", "quantize"]

Array = np.ndarray


@cached
@njit(parallel=True, fastmath=True, nogil=True)
def adam_step(
    param: Array,
    grad: Array,
    exp_avg: Array,
    exp_avg_sq: Array,
    step: int,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    decoupled: bool = False,
) -> None:
    """One step of `torch.optim.Adam`, or if `decoupled` of AdamW, in place. `step` counts from 1.

    The arrays are all float32 or all float64, of one shape, contiguous in the same order, and apart
    in memory. Anything else raises TypeError or ValueError, and changes nothing.

    >>> param, m, v = np.ones(3), np.zeros(3), np.zeros(3)
    >>> adam_step(param, np.ones(3), m, v, step=1, lr=0.1)
    >>> param
    array([0.9, 0.9, 0.9])
    """
    optim.check(
        param, grad, exp_avg, exp_avg_sq, step, lr, beta1, beta2, eps, weight_decay, decoupled
    )
    for task in prange(-(-param.size // TASK)):
        constants = adam_constants(step, lr, beta1, beta2, eps, weight_decay, decoupled)
        for i in range(task * TASK, min((task + 1) * TASK, param.size), WIDTH):
            p, g, m, v = read(param, i), read(grad, i), read(exp_avg, i), read(exp_avg_sq, i)
            p, m, v = adam_update(p, g, m, v, constants)  # optim/rules/adam.py, as the torch API
            write(exp_avg, i, m)
            write(exp_avg_sq, i, v)
            write(param, i, p)


@cached
@njit(parallel=True, fastmath=True, nogil=True)
def moe_feed_forward(
    x: Array,  # [T, D]
    gate: Array,  # [E, D]
    w1: Array,  # int8 [E, I, D]
    w2: Array,  # int8 [E, D, I]
    w3: Array,  # int8 [E, I, D]
    scales1: Array,  # [E, I]
    scales2: Array,  # [E, D]
    scales3: Array,  # [E, I]
    top_k: int,
) -> Array:
    """For each token, the sum over its `top_k` experts of p * W2 @ (silu(W1 @ x) * (W3 @ x)).

    p is the softmax of their logits, `gate @ x`. Floats are float32 or float64; the maths is in
    float32, and the result [T, D] has the dtype of `x`. Weights are read where they lie, and may be
    read-only or memory-mapped. A wrong dtype, shape or layout raises TypeError or ValueError.

    >>> (w, scales), x = quantize(np.ones((4, 8, 8))), np.ones((1, 8))
    >>> moe_feed_forward(x, np.ones((4, 8)), w, w, w, scales, scales, scales, 2).shape
    (1, 8)
    """
    moe.check(x, gate, w1, w2, w3, scales1, scales2, scales3, top_k)
    (experts, inner, dim), y = w1.shape, np.empty(x.shape, x.dtype)

    chunk = moe.chunk_tokens(experts, inner, dim, top_k)  # which bounds the memory below
    for first in range(0, len(x), chunk):
        tokens = moe.as_float32(x[first : first + chunk])
        count, slots = len(tokens), len(tokens) * top_k

        logits = np.empty((count, experts), np.float32)
        for task in prange(moe.logit_tasks(count, experts)):
            moe.logits(logits, tokens, gate, task)
        # A slot is one token at one of its experts. A batch is some slots of the same expert.
        p, slot_of, token_of, batches = moe.route(logits, top_k)

        inputs, hidden = moe.packed(tokens), moe.room_to_pack(slots, inner)
        gated, up = np.empty((slots, inner), np.float32), np.empty((slots, inner), np.float32)
        for task in prange(moe.matmul_tasks(batches, inner)):
            moe.matmul(gated, w1, scales1, inputs, token_of, batches, task)
            moe.matmul(up, w3, scales3, inputs, token_of, batches, task)
        for slot in prange(slots):
            moe.pack_swiglu(hidden, gated, up, slot)

        results, own_row = np.empty((slots, dim), np.float32), moe.counting(slots)
        for task in prange(moe.matmul_tasks(batches, dim)):
            moe.matmul(results, w2, scales2, hidden, own_row, batches, task)
        for token in prange(count):
            moe.weighted_sum(y, first, results, p, slot_of, token)
    return y


def quantize(weight: Array) -> tuple[Array, Array]:
    """int8 codes [..., N, K] and float32 scales [..., N] of float weights, a few rows at a time."""
    if not isinstance(weight, np.ndarray) or weight.dtype.kind != "f" or weight.ndim < 2:
        raise TypeError("weight must be a float array of two or more dimensions")
    if not weight.size:
        raise ValueError(f"weight has shape {list(weight.shape)}; every size must be at least 1")
    codes, scales = np.empty(weight.shape, np.int8), np.empty(weight.shape[:-1], np.float32)
    step = max(weights.QUANTISE_ELEMENTS // weight.shape[-1], 1)
    for matrix in np.ndindex(weight.shape[:-2]):
        for start in range(0, weight.shape[-2], step):
            rows = (*matrix, slice(start, start + step))
            part = torch.from_numpy(np.array(weight[rows], np.float32, order="C"))
            codes[rows], scales[rows] = (result.numpy() for result in weights.quantize(part))
    return codes, scales
