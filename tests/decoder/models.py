"""Tiny random descriptions."""

import torch

from numbakern import QuantizedWeight
from numbakern.decoder import (
    Attention,
    Block,
    Description,
    FeedForward,
    Linear,
    LowRank,
    Mixture,
    Norm,
    Turns,
)
from tests.support import random_stored

VOCABULARY = 50


def random_model(
    formats=("int8",),
    dim=40,
    width=64,
    heads=(4, 2),
    experts=5,
    window=None,
    sinks=False,
    normed=None,
    reordered=False,
    biased=False,
    shared=None,
    renormalize=True,
    neighbours=False,
    table=False,
    rank=0,
    **rounding,
):
    """Attention, a mixture, attention and a dense block. With two experts, routing is fixed."""
    count = iter(range(999))

    def linear(*shape, reordered=False, biased=biased):
        name, order = (
            formats[next(count) % len(formats)],
            torch.randperm(shape[0]) if reordered else None,
        )
        weight = QuantizedWeight(name, *random_stored(name, *shape), row_order=order, **rounding)
        factors = (torch.randn(*shape[:-2], rank, n) / 8 for n in (shape[-1], shape[-2]))
        bias = torch.randn(shape[:-1]) / 2 if biased else None
        return Linear(weight, bias, LowRank(*factors) if rank else None)

    def norm(size):
        return Norm(torch.rand(size) + 0.5, 0.01)

    def attention(window):
        sizes = [n * width for n in heads]
        norms = [normed and norm(width if normed == "each" else size) for size in sizes]
        projections = [linear(size, dim, reordered=reordered) for size in sizes]
        projections += [linear(sizes[1], dim), linear(dim, sizes[0])]
        return Attention(
            *projections, None, window, torch.randn(heads[0]) if sinks else None, *norms
        )

    def feed_forward(*experts):
        return FeedForward(*(linear(*experts, dim, dim) for _ in range(3)))

    def router(rows):
        return Linear(torch.randn(rows, dim) / dim**0.5, torch.randn(rows) if biased else None)

    extras = (shared and feed_forward(), router(1) if shared == "gated" else None)
    mixture = Mixture(router(experts), feed_forward(experts), 2, renormalize, *extras)
    bodies = attention(window), mixture, attention(None), feed_forward()
    frequencies = 100.0 ** -torch.linspace(0, 1, width // 2)
    return Description(
        embedding=linear(VOCABULARY, dim).weight,
        blocks=tuple(Block(norm(dim), body, 0.7) for body in bodies),
        norm=norm(dim),
        head=linear(VOCABULARY, dim, biased=False),
        frequencies=Turns(torch.rand(600, width // 2, 2).bfloat16() - 0.5)
        if table
        else frequencies,
        rotates_neighbours=neighbours,
        rotary_gain=1.1,
        embedding_gain=dim**0.5,
        logit_gain=0.3,
    )


def inputs(padding, tokens):
    """Ids, positions and the mask of sequences that are padded on the left."""
    mask = torch.arange(tokens) >= torch.tensor(padding)[:, None]
    return torch.randint(VOCABULARY, mask.shape), (mask.cumsum(1) - 1).clamp(min=0), mask
