"""The gated delta rule as a function of tensors, which autograd can go through."""

from math import isqrt
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..runtime.tensors import FLOAT_DTYPES, check, contiguous
from ..runtime.threads import threads
from ..runtime.views import flat
from .kernels import Operands, backward_kernel, forward_kernel
from .loops import Counts, delta_backward, delta_forward

MAX_WIDTH = 1024  # a head's key is held as one vector, and its value lies on the stack


def _check(operands: tuple[Tensor, ...]) -> None:
    for name, tensor in zip(Operands._fields, operands, strict=False):
        check(name, tensor, FLOAT_DTYPES)
    q, _, v, *_ = operands
    if q.dim() != 4 or v.dim() != 4 or 0 in (*q.shape, *v.shape) or v.shape[2] % q.shape[2]:
        raise ValueError(
            f"q is {list(q.shape)} and v is {list(v.shape)}, but both must be [batch, tokens, "
            "heads, width], not empty, and with as many of v's heads to each of q's"
        )
    (batch, tokens, _, key_width), (heads, value_width) = q.shape, v.shape[2:]
    if max(key_width, value_width) > MAX_WIDTH:
        raise ValueError(f"heads are {key_width} by {value_width}; neither may pass {MAX_WIDTH}")
    each = batch, tokens, heads
    shapes = q.shape, q.shape, (*each, value_width), each, each
    shapes_of_all = *shapes, (batch, heads, key_width, value_width)
    for name, tensor, shape in zip(Operands._fields, operands, shapes_of_all, strict=False):
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(shape)}")


def _singles(tensor: Tensor) -> Tensor:
    return contiguous(tensor.float())


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty(*tensor.shape, dtype=torch.float32).copy_(tensor)


def _counts(q: Tensor, v: Tensor) -> Counts:
    return q.shape[0], q.shape[1], q.shape[2], v.shape[2]


class _Rule(torch.autograd.Function):
    """It saves its inputs, and nothing else."""

    @staticmethod
    def forward(ctx: Any, *operands: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(*operands)
        x = *map(_singles, operands[:-1]), _own_copy(operands[-1])
        q, _, v, *_, memory = x
        out, kernel = v.new_empty(*v.shape), forward_kernel(*memory.shape[2:])
        delta_forward(kernel.address, _counts(q, v), tuple(map(flat, x)), flat(out))
        return out, memory

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_memory: Tensor) -> tuple[Tensor, ...]:
        _check(saved := ctx.saved_tensors)  # a hook may have given back anything
        check("the gradient", d_out, FLOAT_DTYPES)
        x, d_out = tuple(map(_singles, saved)), _singles(d_out)
        q, _, v, *_, memory = x
        if d_out.shape != v.shape or d_memory.shape != memory.shape:
            raise ValueError("the delta rule's inputs have changed their shapes since its call")
        batch, tokens, key_heads, heads = counts = _counts(q, v)
        d_q, d_k = (q.new_empty(batch, tokens, heads, q.shape[3]) for _ in range(2))
        d = d_q, d_k, *(t.new_empty(*t.shape) for t in x[2:-1]), _own_copy(d_memory)
        stretch = isqrt(tokens)  # which keeps the fewest memories
        tasks, kept = min(threads(), batch * heads), -(-tokens // stretch) + stretch
        history = q.new_empty(tasks, kept, *memory.shape[2:])
        delta_backward(
            backward_kernel(*memory.shape[2:]).address,
            counts,
            tuple(map(flat, x)),
            flat(d_out),
            tuple(map(flat, d)),
            flat(history).reshape(tasks, -1),
            stretch,
        )
        return *(t.unflatten(2, (key_heads, -1)).sum(3) for t in d[:2]), *d[2:]


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, rates: Tensor, memory: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """For each token: S = exp(log_decay) * S;  S += outer(k, rate * (v - k @ S));  out = q @ S.

    `k` is first scaled to length one, and `q` to one over the root of its width.

    Args:
        q, k: [B, T, key heads, K]. Neighbouring heads share one.
        v: [B, T, H, V].
        log_decays, rates: [B, T, H].
        memory: S before the first token, [B, H, K, V]. None is zeros.

    Returns `out` [B, T, H, V] and the last S, both in float32. Raises TypeError or ValueError for
    other shapes, and for tensors that are not floats of 16 or 32 bits on the CPU.
    """
    _check((q, k, v, log_decays, rates) + (() if memory is None else (memory,)))
    if memory is None:
        memory = q.new_zeros(()).expand(len(q), v.shape[2], q.shape[3], v.shape[3])
    return _Rule.apply(q, k, v, log_decays, rates, memory)
