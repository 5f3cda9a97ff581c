"""Experts in block formats, against float64."""

import pytest
import torch

from numbakern import QuantizedWeight
from numbakern.moe import fused_experts, reference
from numbakern.moe.experts import Experts, flatten
from numbakern.moe.layer import Int8Experts
from synthetic.weights import random_weight
from tests.support import worst_error

COUNT, INNER, DIM = 4, 256, 256
MIXES = [("Q4_K", "Q6_K", "Q4_K"), ("Q4_K", "MXFP4", "Q8_0"), ("Q8_0", "int8", None)]
MIXES += [("IQ2_S", "IQ3_XXS", "Q4_K")]  # whose gate and up take their input in different orders
# Two roundings of activations, each by at most 1 / 254 or 1 / 65534 of a group's largest.
BOUNDS = {None: 3e-2, torch.int16: 2e-4}


def lying_apart(weight):
    codes, scales = (
        t if t is None else [*map(torch.clone, t)] for t in (weight.codes0, weight.scales0)
    )
    return QuantizedWeight(weight.stored.format.name, codes, scales)


def experts_in(formats, apart=(), biased=True):
    """Ours, and the same in float64."""
    shapes = (COUNT, INNER, DIM), (COUNT, DIM, INNER), (COUNT, INNER, DIM)
    pairs = [
        random_weight(f, *s) if f else (None, None) for f, s in zip(formats, shapes, strict=True)
    ]
    ours = [lying_apart(w) if i in apart and w is not None else w for i, (w, _) in enumerate(pairs)]
    rest = [None] * 3 + [
        torch.randn(w.shape[:2]) if biased and w is not None else None for w in ours
    ]
    return Experts(*ours, *rest), Experts(*(exact for _, exact in pairs), *rest)


def inputs(tokens):
    x, weights = torch.randn(tokens, DIM), torch.rand(tokens, 2) + 0.1
    return x.requires_grad_(), torch.randint(COUNT, (tokens, 2)), weights.requires_grad_()


@pytest.mark.parametrize("apart", [(), (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("formats", MIXES, ids=str)
def test_outputs_and_gradients(formats, apart):
    ours, exact = experts_in(formats, apart, biased=len(apart) != 2)
    for tokens, activation_dtype in ((1, None), (70, None), (1, torch.int16), (70, torch.int16)):
        x, indices, weights = inputs(tokens)
        layer = Int8Experts(ours, activation_dtype=activation_dtype)
        y = layer.weighted_sum(x, indices, weights)
        expected = reference.experts(x, indices, weights, exact)
        assert worst_error(y, expected) < BOUNDS[activation_dtype]
        with torch.inference_mode():
            assert torch.equal(layer.weighted_sum(x, indices, weights), y)
        upstream = torch.randn_like(y)
        got, wanted = (
            torch.autograd.grad((t * upstream).sum(), (x, weights)) for t in (y, expected)
        )
        assert worst_error(got[0], wanted[0]) < BOUNDS[torch.int16]
        assert worst_error(got[1], wanted[1].flatten()) < BOUNDS[torch.int16]


@pytest.mark.parametrize("apart", [(), (0, 2)])
def test_opcheck_and_compiling(apart):
    ours, _ = experts_in(MIXES[0], apart)
    (tensors, formats), given = flatten(ours), inputs(5)
    options = "silu", None, True, torch.float32, formats, [*tensors[9:]] or None
    results = torch.library.opcheck(
        torch.ops.numbakern.fused_experts, (*given, *tensors[:9], *options)
    )
    assert set(results.values()) == {"SUCCESS"}
    torch.compiler.reset()
    eager = Int8Experts(ours).weighted_sum
    ys = [f(*given) for f in (eager, torch.compile(eager, fullgraph=True, backend="aot_eager"))]
    assert torch.equal(*ys)
    assert torch.equal(*(torch.autograd.grad(y.sum(), given[0])[0] for y in ys))


def test_a_weight_comes_as_it_is_stored():
    (w1, w2, w3, *_), _ = experts_in(MIXES[0])
    with pytest.raises(ValueError, match="w2 is quantised; pass it as stored"):
        fused_experts(*inputs(1), w1, w2.mT, w3, None, None, None)
    with pytest.raises(ValueError, match="w3 has shape"):
        fused_experts(*inputs(1), w1, w2, w3[:, :32], None, None, None)
