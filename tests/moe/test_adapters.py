"""Low-rank terms on experts, against float64 weights that have them added."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from numbakern.moe import reference
from numbakern.moe.adapters import Adapters
from numbakern.moe.experts import Experts, flatten
from numbakern.moe.layer import Int8Experts
from numbakern.quantized.low_rank import LowRank
from numbakern.runtime import scratch
from tests.moe.kinks import jumps
from tests.moe.test_formats import BOUNDS, MIXES, experts_in
from tests.support import random_experts, worst_error


def random_adapters(w, first, last):
    """Of these ranks, where 0 leaves one out."""
    (count, inner, dim), halves = w.w1.shape, 1 + (w.w3 is not None)

    def term(rank, *widths):
        factors = (torch.randn(count, rank, n) / (rank * widths[0]) ** 0.25 for n in widths)
        return LowRank(*(factor.requires_grad_() for factor in factors)) if rank else None

    return Adapters(term(first, dim, halves * inner), term(last, inner, dim))


def merged(w, adapters):
    def matrix(i, term, part=slice(None)):
        if w[i] is None:
            return None
        values = w[i].double() * (1 if w[3 + i] is None else w[3 + i].double()[..., None])
        return values + term.b[..., part].double().mT @ term.a.double() if term else values

    (first, last), inner = adapters, w.w1.shape[1]
    matrices = matrix(0, first, slice(inner)), matrix(1, last), matrix(2, first, slice(inner, None))
    return Experts(*matrices, None, None, None, *w[6:])


def inputs(w, tokens, chosen=2, dtype=torch.float32):
    x, weights = torch.randn(tokens, w.w1.shape[2]).to(dtype), torch.rand(tokens, chosen) + 0.1
    return x.requires_grad_(), torch.randint(len(w.w1), (tokens, chosen)), weights.requires_grad_()


def errors(layer, exact, adapters, routed, at_once=1000):
    """Of the result, and the worst of all gradients', over calls of `at_once` tokens."""
    calls = zip(*(tensor.split(at_once) for tensor in routed), strict=True)
    y = torch.cat([layer.weighted_sum(*call, adapters) for call in calls])
    leaves = [*routed[::2], *(factor for factor in adapters.factors() if factor is not None)]
    upstream = torch.randn_like(y)

    def exact_result(w):
        return reference.experts(*routed, merged(w, adapters), layer.activation, layer.limit)

    def gradients(result):
        return torch.autograd.grad((result * upstream).sum(), leaves)

    if layer.limit:  # A token within rounding of the limit has no one right gradient.
        jump = jumps(lambda w: gradients(exact_result(w))[0], exact, y.dtype)
        upstream[jump > 1e-3] = 0
    expected = exact_result(exact)
    pairs = zip(gradients(y), gradients(expected), strict=True)
    return worst_error(y, expected), max(worst_error(a.flatten(), b.flatten()) for a, b in pairs)


@settings(max_examples=settings().max_examples // 2)
@given(
    shape=st.tuples(st.integers(1, 5), st.integers(8, 300), st.integers(8, 300)),
    ranks=st.sampled_from([(1, 1), (8, 8), (3, 0), (0, 5), (19, 10)]),
    tokens=st.sampled_from([1, 2, 7, 150]),
    gated=st.booleans(),
    biased=st.booleans(),
    seed=st.integers(0, 99),
)
def test_outputs_and_all_gradients_match_float64(shape, ranks, tokens, gated, biased, seed):
    torch.manual_seed(seed)
    w = random_experts(*shape, gated, biased)
    layer, adapters = Int8Experts(w, limit=2.0), random_adapters(w, *ranks)
    # Several calls, since one token's gradient can be a multiple of a single sum that cancels.
    routed = inputs(w, max(tokens, 6), chosen=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scratch, "MAX_CHUNK_TOKENS", 100)
        assert max(errors(layer, w, adapters, routed, at_once=tokens)) < 1e-5


@pytest.mark.parametrize("apart", [(), (0, 1, 2)])
def test_block_formats(apart):
    ours, exact = experts_in(MIXES[0], apart)
    found = errors(Int8Experts(ours), exact, random_adapters(ours, 8, 4), inputs(ours, 70))
    assert found[0] < BOUNDS[None]
    assert found[1] < BOUNDS[torch.int16]


def test_16_bit_input_costs_only_its_rounding():
    w = random_experts(3, 70, 50)
    routed = inputs(w, 9, dtype=torch.bfloat16)
    assert max(errors(Int8Experts(w), w, random_adapters(w, 4, 4), routed)) < 2**-8


def test_no_bit_depends_on_the_threads(set_threads):
    w, results = random_experts(4, 300, 280), []
    adapters, routed = random_adapters(w, 8, 8), inputs(w, 200)
    for threads in (1, 3):
        set_threads(threads)
        y = Int8Experts(w).weighted_sum(*routed, adapters)
        results.append([y, *torch.autograd.grad(y.square().sum(), adapters.factors())])
    assert all(map(torch.equal, *results))


def test_opcheck():
    w = random_experts(3, 16, 24)
    (tensors, formats), factors = flatten(w), random_adapters(w, 0, 2).factors()
    options = "silu", None, False, torch.float32, formats, None
    arguments = (*factors, *inputs(w, 5), *tensors, *options)
    results = torch.library.opcheck(torch.ops.numbakern.adapted_experts, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: (a[:2], b), r"first adapter.a has shape \[2, 4, 24\]"),
        (lambda a, b: (a, b[..., :16]), r"first adapter.b has shape \[3, 4, 16\]"),
        (lambda a, b: (a[:, :0], b[:, :0]), "a rank from 1"),
        (lambda a, b: (a, b.mT.contiguous().mT), "its rows must lie in memory"),
        (lambda a, b: (a.double(), b), "convert it to torch.float32"),
        (lambda a, b: (a, None), "must be a tensor"),
    ],
)
def test_a_factor_that_does_not_fit_is_named(change, message):
    w = random_experts(3, 16, 24)
    adapters = Adapters(LowRank(*change(*random_adapters(w, 4, 0).first)))
    with pytest.raises((TypeError, ValueError), match=message):
        Int8Experts(w).weighted_sum(*inputs(w, 2), adapters)
