"""Tiny random descriptions."""

import pytest
import torch

from numbakern import QuantizedWeight
from numbakern.decoder import (
    Attention,
    Block,
    ByHead,
    Convolution,
    DeltaNet,
    Description,
    FeedForward,
    GatedConvolution,
    Indexer,
    LatentAttention,
    LayerInput,
    LayerInputs,
    Linear,
    LowRank,
    Mixer,
    Mixture,
    NGrams,
    Norm,
    Normed,
    Routing,
    StreamsBlock,
    Sum,
    Turns,
)
from numbakern.decoder import model as decoder_model
from numbakern.decoder.kernels import attending
from numbakern.models.cuts import cuts
from synthetic.weights import random_stored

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


KINDS = ("delta net", "convolution", "latent", "indexed", "shared keys", "routed", "streams")


def random_hybrid(kind, dim=43, width=22, rank=0):
    """Two blocks around a newer kind, in float, at sizes that fill no vector."""

    def linear(rows, channels=dim, *stack, biased=True):
        factors = (torch.randn(*stack, rank, n) / 8 for n in (channels, rows))
        weight, bias = torch.randn(*stack, rows, channels), torch.randn(*stack, rows) / 4
        return Linear(
            weight / channels**0.5, bias if biased else None, LowRank(*factors) if rank else None
        )

    def norm(size=dim, **fields):
        return Norm(torch.rand(size) - 0.5, 0.01, offset=1.0, **fields)

    def parts(*sizes):
        whole = linear(sum(sizes))
        return [whole._replace(rows=cut) for cut in cuts(*sizes)]

    def convolution(channels, **fields):
        return Convolution(torch.randn(channels, 1, 3) / 2, torch.randn(channels) / 4, **fields)

    def attention(**fields):
        query, gate, key = parts(3 * width, 3 * width, width)
        return Attention(
            query,
            key,
            key,
            linear(dim, 3 * width),
            gate=gate,
            head_width=width,
            value_norm=norm(width),
            **fields,
        )

    def feed_forward(*stack):
        return FeedForward(*(linear(dim, dim, *stack) for _ in range(3)), "gelu_tanh")

    def delta_net():
        mixed = 4 * 5 + 6 * width
        own = convolution(mixed, is_activated=True), torch.randn(6), torch.randn(6) - 1, norm(width)
        return DeltaNet(*parts(mixed, 6 * width, 6, 6), *own, linear(dim, 6 * width), key_heads=2)

    def latent():
        stacks = (
            ByHead(torch.randn(3, 7, width) / 4, is_transposed=True),
            ByHead(torch.randn(3, 9, width) / 4),
        )
        return LatentAttention(
            linear(3 * 13, 11),
            *parts(6, width),
            norm(width),
            *stacks,
            linear(dim, 27),
            0.3,
            (linear(11), norm(11)),
        )

    def routed():
        routing = Routing(
            True, torch.randn(9) / 4, 3, 2, gain=1.5, gains=torch.rand(9), norm=norm()
        )
        router = Linear(torch.randn(9, dim) / dim**0.5)
        return Sum(
            Mixture(router, feed_forward(9), 4, routing=routing, norm=norm()), feed_forward()
        )

    def layer_input():
        inputs = LayerInputs(torch.randn(VOCABULARY, 14), linear(14), norm(7, gain=0.5), 0.7)
        return LayerInput(inputs, 1, linear(7), linear(dim, 7), "gelu_tanh")

    def mixer():
        return Mixer(norm(3 * dim, run=dim), linear(5, 3 * dim), linear(3 * dim, 5))

    first = attention(window=9 if kind == "shared keys" else None)
    second = {
        "delta net": delta_net,
        "convolution": lambda: GatedConvolution(
            *parts(530, 530, 530), convolution(530, spacing=2), linear(dim, 530)
        ),
        "latent": latent,
        "indexed": lambda: attention(indexer=Indexer(*parts(40 * 7, 7), norm(7), norm(7), 9, 3)),
        "shared keys": lambda: first._replace(query=linear(3 * width), reuses_keys=True),
        "routed": routed,
        "streams": feed_forward,
    }[kind]()
    blocks = (
        Block(norm(), Normed(first, norm()), scale=torch.tensor([0.8])),
        Block(None, Normed(second, norm(), before=norm())),
        Block(None, layer_input(), 0.5, torch.tensor([1.3])),
    )
    if kind == "streams":
        hashing = (
            torch.tensor([3, 5, 7]) * 10**9 + 1,
            torch.tensor([11, 13, 7, 5]),
            torch.tensor([0, 11, 24, 31]),
        )
        norms = [norm(3 * dim, run=dim) for _ in range(3)]
        ngrams = NGrams(
            torch.randn(36, 5),
            *hashing,
            4,
            linear(3 * dim, 20),
            linear(dim, 20),
            *norms,
            convolution(3 * dim, is_activated=True, spacing=3),
        )
        blocks = (
            StreamsBlock(mixer(), linear(3, 3 * dim), first),
            ngrams,
            StreamsBlock(mixer(), linear(3, 3 * dim), second),
        )
    return Description(
        embedding=torch.randn(VOCABULARY, dim),
        blocks=blocks,
        norm=mixer() if kind == "streams" else norm(),
        head=linear(VOCABULARY, biased=False),
        frequencies=100.0 ** -torch.linspace(0, 1, 3),
        embedding_gain=1.2,
        logit_gain=0.7,
        logit_cap=2.0,
    )


def in_steps(decoder, ids, positions, mask, steps, split_tokens):
    """Each step's logits. Splits and chunks are small, so that steps cross them."""
    cache, pieces = decoder.new_cache(len(ids)), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attending, "SPLIT_TOKENS", split_tokens)
        patch.setattr(decoder_model, "CHUNK_ROWS", 100)
        for new, places in zip(ids.split(steps, 1), positions.split(steps, 1), strict=True):
            seen = mask[:, : cache.length + new.shape[1]]
            pieces.append(decoder(new, cache, positions=places, mask=seen, keep=None))
    return pieces
