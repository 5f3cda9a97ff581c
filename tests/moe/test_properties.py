import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from numbakern.moe import fused_experts, reference
from numbakern.moe.activations import ACTIVATIONS
from tests.moe.kinks import jumps
from tests.support import BOUNDS, expected_output, random_experts, random_layer, worst_error

pytestmark = pytest.mark.usefixtures("backend")
DTYPES = st.sampled_from(list(BOUNDS))
TOKENS = st.sampled_from([1, 2, 3, 5, 8, 31, 150])
WIDTHS = st.sampled_from([128, 129, 191, 256, 600, 2100])
SEEDS = st.integers(0, 99)


def call(x, indices, weights, experts, **options):
    biases = {name: getattr(experts, name) for name in ("bias1", "bias2", "bias3")}
    return fused_experts(x, indices, weights, *experts[:6], **biases, **options)


@example(  # One gate is 3e-5 from the limit.
    tokens=5, widths=(129, 129), count=3, chosen=4, dtype=torch.bfloat16, index_dtype=torch.int32,
    activation="silu", limit=0.75, gated=True, biased=True, seed=3,
)  # fmt: skip
@given(
    tokens=TOKENS,
    widths=st.tuples(WIDTHS, WIDTHS).filter(lambda pair: min(pair) < 1000),
    count=st.integers(1, 5),
    chosen=st.integers(1, 4),
    dtype=DTYPES,
    index_dtype=st.sampled_from([torch.int32, torch.int64]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    limit=st.sampled_from([None, 0.75]),
    gated=st.booleans(),
    biased=st.booleans(),
    seed=SEEDS,
)
def test_experts_and_their_gradients_match_float64(
    tokens, widths, count, chosen, dtype, index_dtype, activation, limit, gated, biased, seed
):
    torch.manual_seed(seed)
    experts = random_experts(count, *widths, gated, biased)
    x = torch.randn(tokens, widths[1]).to(dtype).requires_grad_()
    indices = torch.randint(-count, count, (tokens, chosen), dtype=index_dtype)
    weights = (torch.rand(tokens, chosen) + 0.1).requires_grad_()
    y = call(x, indices, weights, experts, activation=activation, limit=limit)
    expected = reference.experts(x, indices, weights, experts, activation, limit)
    assert y.dtype is dtype
    assert worst_error(y, expected) <= BOUNDS[dtype]

    grad = torch.randn_like(y)
    grad_x, grad_weights = torch.autograd.grad(y, (x, weights), grad)
    exact_x, exact_weights = torch.autograd.grad(expected, (x, weights), grad.double())
    errors = (grad_x.double() - exact_x).norm(dim=1) / exact_x.double().norm(dim=1)
    if limit or activation in ("relu", "clamped_swiglu"):

        def exact_gradient(w):
            exact = reference.experts(x, indices, weights, w, activation, limit)
            return torch.autograd.grad(exact, x, grad.double())[0]

        assert (errors <= BOUNDS[dtype] + jumps(exact_gradient, experts, dtype)).all()
        assert tokens < 8 or errors.median() <= BOUNDS[dtype]
    else:
        assert errors.max() <= BOUNDS[dtype]
    size = grad.double().norm(dim=1) * expected.norm(dim=1) / weights.amin(1)
    assert ((grad_weights - exact_weights).abs().amax(1) <= BOUNDS[dtype] * size).all()


@given(
    tokens=TOKENS,
    dim=st.sampled_from([1, 2, 33, 2880]),
    inner=st.sampled_from([1, 3, 33]),
    dtype=DTYPES,
    seed=SEEDS,
)
def test_narrow_experts_are_right_to_the_size_of_their_terms(tokens, dim, inner, dtype, seed):
    torch.manual_seed(seed)
    experts, x = random_experts(3, inner, dim), torch.randn(tokens, dim).to(dtype)
    routes = torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)
    sizes = experts._replace(
        **{name: getattr(experts, name).int().abs() for name in ("w1", "w2", "w3")}
    )
    terms = reference.experts(x.abs(), *routes, sizes, "relu")
    difference = call(x, *routes, experts) - reference.experts(x, *routes, experts)
    assert (difference.norm(dim=1) <= BOUNDS[dtype] * terms.norm(dim=1) + 1e-7 * dim**0.5).all()


@given(tokens=TOKENS, dim=WIDTHS, dtype=DTYPES, seed=SEEDS)
def test_int8_activations_stay_within_their_rounding(tokens, dim, dtype, seed):
    torch.manual_seed(seed)
    layer, x = random_layer(dim, activation_dtype=torch.int8), torch.randn(tokens, dim).to(dtype)
    assert 1e-3 < worst_error(layer(x), expected_output(layer, x)) < 0.03


@given(
    tokens=TOKENS,
    dim=st.sampled_from([1, 17, 64, 200]),
    count=st.sampled_from([1, 3, 8, 67]),
    chosen=st.integers(1, 8),
    dtype=DTYPES,
    renormalize=st.booleans(),
    seed=SEEDS,
)
def test_routing_matches_float64_with_ties_to_the_lower_expert(
    tokens, dim, count, chosen, dtype, renormalize, seed
):
    torch.manual_seed(seed)
    layer = random_layer(dim, 4, count, min(chosen, count), renormalize=renormalize).to(dtype)
    layer.gate.weight.data = (
        torch.randint(-2, 3, (count, dim)).to(dtype) / 4
    )  # exact sums, many ties
    x = torch.randint(-2, 3, (tokens, dim)).to(dtype)
    indices, weights = layer.route(x)
    expected = reference.route(x, layer.gate.weight, layer.num_activated_experts, renormalize)
    assert torch.equal(indices, expected[0])
    torch.testing.assert_close(weights.double(), expected[1], rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("dtype", BOUNDS)
def test_one_huge_channel(dtype):
    layer, x = random_layer(512, 256), torch.randn(16, 512) / 50
    x[:, 7] = 20
    x = x.to(dtype)
    assert worst_error(layer(x), expected_output(layer, x)) <= (
        1e-5 if dtype is torch.float32 else 1e-2
    )


@pytest.mark.parametrize("activation_dtype", [None, torch.int8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, 1e30])
def test_nothing_crosses_tokens(poison, dtype, activation_dtype):
    layer, x = random_layer(activation_dtype=activation_dtype), torch.randn(3, 128).to(dtype)
    alone = torch.cat([layer(token[None]) for token in x])
    x[1, 5] = poison
    y, indices = layer(x), layer.route(x)[0]
    assert torch.equal(y[::2], alone[::2])
    assert not y[1].isfinite().any()
    assert indices.min() >= 0
    assert indices.max() < 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gain", [1, 30, 1000])
def test_under_a_clamp_the_error_follows_the_values_before_it(dtype, gain):
    """Those that stay under the limit are small, but are sums of terms as large as the others."""
    experts, x = random_experts(4, 512, 512), (torch.randn(16, 512) * gain).to(dtype)
    routes = torch.randint(4, (16, 2)), torch.rand(16, 2) + 0.1
    y = call(x, *routes, experts, activation="clamped_swiglu")
    expected = reference.experts(x, *routes, experts, "clamped_swiglu")
    assert worst_error(y, expected) <= BOUNDS[dtype] * max(gain / 7, 1) ** 0.5
