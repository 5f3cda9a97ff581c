"""The decoder in plain torch, with no cache: its specification, and the oracle of its tests.

It computes in the dtype of its input. In float64, weights are expanded and nothing is rounded.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ..moe.reference import activate
from ..quantized.low_rank import LowRank
from .description import Attention, Block, Description, FeedForward, Linear, Mixture, Norm, Turns

Chooser = Callable[[Tensor, int], Tensor]  # of a router's logits and a count: the experts to take


def best(logits: Tensor, count: int) -> Tensor:
    return logits.sort(descending=True, stable=True).indices[..., :count]


def linear(x: Tensor, layer: Linear) -> Tensor:
    bias = None if layer.bias is None else layer.bias.to(x.dtype)
    y = functional.linear(x, layer.weight.to(x.dtype), bias)
    if layer.low_rank:
        a, b = (factor.to(x.dtype) for factor in layer.low_rank)
        y = y + x @ a.T @ b
    return y


def norm(x: Tensor, layer: Norm) -> Tensor:
    runs = x.unflatten(-1, (-1, len(layer.weight)))
    return (
        runs * (runs.square().mean(-1, keepdim=True) + layer.eps).rsqrt() * layer.weight
    ).flatten(-2)


def rotate(x: Tensor, positions: Tensor, model: Description) -> Tensor:
    if isinstance(model.frequencies, Turns):
        cos, sin = model.frequencies.table[positions[:, None]].to(x.dtype).unbind(-1)
    else:
        angles = (positions[:, None, :, None].float() * model.frequencies.float()).double()
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    shape, axis = ((-1, 2), -1) if model.rotates_neighbours else ((2, -1), -2)
    a, b = x.unflatten(-1, shape).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2) * model.rotary_gain


def attention(
    x: Tensor, layer: Attention, model: Description, positions: Tensor, mask: Tensor
) -> Tensor:
    q, k, v = (linear(x, projection) for projection in layer[:3])  # [B, T, heads * width]
    q, k = (t if n is None else norm(t, n) for t, n in ((q, layer.query_norm), (k, layer.key_norm)))
    q, k, v = (t.unflatten(-1, (-1, model.head_dim)).transpose(1, 2) for t in (q, k, v))
    q, k = rotate(q, positions, model), rotate(k, positions, model)  # [B, heads, T, width]
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))

    distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])  # [T, T]
    seen = (distance >= 0) & (distance < (layer.window or torch.inf)) & mask[:, None, None]
    scale = model.head_dim**-0.5 if layer.scale is None else layer.scale
    scores = (q @ k.mT * scale).masked_fill(~seen, -torch.inf)
    sinks = x.new_full((1,), -1e30) if layer.sinks is None else layer.sinks.to(x.dtype)
    shares = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)
    return linear((shares[..., :-1] @ v).transpose(1, 2).flatten(2), layer.out)


def feed_forward(x: Tensor, layer: FeedForward) -> Tensor:
    hidden = activate(linear(x, layer.gate), linear(x, layer.up), layer.activation, layer.limit)
    return linear(hidden, layer.down)


def of_expert(stack: Linear, e: int) -> Linear:
    weight, bias, term = stack
    return Linear(
        weight[e], None if bias is None else bias[e], term and LowRank(term.a[e], term.b[e])
    )


def mixture(x: Tensor, layer: Mixture, choose: Chooser = best) -> Tensor:
    logits, y = linear(x, layer.router), torch.zeros_like(x)  # [B, T, E]
    picks = choose(logits, layer.chosen)  # [B, T, A]
    weights = logits.softmax(-1).gather(-1, picks)
    weights = weights / weights.sum(-1, keepdim=True) if layer.renormalize else weights
    for e in picks.unique().tolist():
        own = (of_expert(stack, e) for stack in layer.experts[:3])
        expert, tokens = FeedForward._make((*own, *layer.experts[3:])), (picks == e).any(-1)
        y[tokens] += feed_forward(x[tokens], expert) * weights[picks == e][:, None]
    if layer.shared:
        share = linear(x, layer.shared_gate).sigmoid() if layer.shared_gate else 1
        y += share * feed_forward(x, layer.shared)
    return y


def block(
    x: Tensor,
    layer: Block,
    model: Description,
    positions: Tensor,
    mask: Tensor,
    choose: Chooser = best,
) -> Tensor:
    body, normed = layer.body, norm(x, layer.norm).to(x.dtype)
    if isinstance(body, Attention):
        return x + layer.gain * attention(normed, body, model, positions, mask)
    if isinstance(body, Mixture):
        return x + layer.gain * mixture(normed, body, choose)
    return x + layer.gain * feed_forward(normed, body)


def logits(
    model: Description,
    ids: Tensor,
    positions: Tensor,
    mask: Tensor,
    dtype: torch.dtype = torch.float64,
) -> Tensor:
    """For ids, positions and a boolean mask, all [B, T]."""
    x = functional.embedding(ids, model.embedding).to(dtype) * model.embedding_gain
    for layer in model.blocks:
        x = block(x, layer, model, positions, mask)
    return linear(norm(x, model.norm), model.head) * model.logit_gain
