import copy
import pickle

import numpy as np
import pytest
import torch

from numbakern import Int8Linear
from numbakern.quantized.weights import quantize
from numbakern.runtime import scratch
from tests.support import random_codes, worst_error


def test_quantiser_follows_gpt_fasts_rule():
    weight = torch.randn(3, 700, 500).bfloat16()
    weight[0, 0], weight[0, 1] = 0, 1e-30
    codes, scales = quantize(weight)
    values = weight.float().numpy()
    expected = np.maximum(np.abs(values).max(-1) / np.float32(127.5), np.finfo(np.float32).eps)
    np.testing.assert_array_equal(scales, expected)
    np.testing.assert_array_equal(codes, np.clip(np.round(values / expected[..., None]), -128, 127))
    assert codes.min() == -128


def test_from_float_keeps_the_original_and_gpt_fasts_keys():
    original = torch.nn.Linear(200, 30)
    before, x = original.weight.clone(), torch.randn(2, 3, 200)
    layer = Int8Linear.from_float(original)
    assert torch.equal(original.weight, before)
    assert set(layer.state_dict()) == {"weight", "scales", "bias"}
    assert worst_error(layer(x), original(x).double()) < 0.01
    empty = Int8Linear(200, 30, bias=True)
    empty.load_state_dict(layer.state_dict())
    assert torch.equal(empty(x), layer(x))


def test_float_weights_are_not_truncated_on_loading():
    with pytest.raises(TypeError, match="from_float"):
        Int8Linear(4, 4).load_state_dict({"weight": torch.randn(4, 4), "scales": torch.ones(4)})


@pytest.mark.parametrize(
    "change",
    [
        torch.nn.Module.half,
        torch.nn.Module.bfloat16,
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
    ],
)
def test_tiny_scales_survive_casts_and_copies(change):
    codes, scales = random_codes(8, 64)
    layer, x = Int8Linear._sharing(codes, scales * 1e-9, None, None), torch.randn(64)
    before = layer(x)
    assert torch.equal(change(layer)(x), before)


def test_first_and_second_derivatives_are_right():
    layer = Int8Linear.from_float(torch.nn.Linear(40, 24))
    weight, x = layer.codes * layer.scales[:, None], torch.randn(5, 40, requires_grad=True)
    results = []
    for y in (layer(x), x @ weight.T + layer.bias):
        first = torch.autograd.grad(y.square().sum(), (x, layer.bias), create_graph=True)
        results.append((*first, *torch.autograd.grad(first[0].square().sum(), x)))
    torch.testing.assert_close(*results)


def test_chunks_give_the_same_bits(monkeypatch):
    layer = Int8Linear.from_float(torch.nn.Linear(70, 9))
    x = torch.randn(50, 70, requires_grad=True)
    whole = layer(x), *torch.autograd.grad(layer(x).square().sum(), x)
    monkeypatch.setattr(scratch, "MAX_CHUNK_TOKENS", 7)
    y = layer(x[None])[0]  # a new shape, so a new plan
    torch.testing.assert_close(
        (y, *torch.autograd.grad(y.square().sum(), x)), whole, rtol=0, atol=0
    )


def test_no_tokens():
    x = torch.empty(0, 4, requires_grad=True)
    Int8Linear(4, 3)(x).sum().backward()
    assert (Int8Linear(4, 3)(x).shape, x.grad.shape) == ((0, 3), (0, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Int8Linear(4, 4)(torch.ones(5)), ValueError, "last size must be 4"),
        (lambda: Int8Linear(4, 4)(torch.ones(4).double()), TypeError, "x has dtype"),
        (lambda: Int8Linear(4, 4)([1.0] * 4), TypeError, "x must be a tensor"),
        (lambda: Int8Linear(4, 4, device="meta")(torch.ones(4)), ValueError, "meta device"),
        (lambda: Int8Linear(4, 4, True, device="meta")(torch.ones(4)), ValueError, "load them"),
        (lambda: Int8Linear(1 << 25, 4), ValueError, "in_features"),
        (lambda: Int8Linear(4, 4, activation_dtype=torch.half), ValueError, "activation_dtype"),
        (lambda: quantize(torch.full((2, 2), torch.inf)), ValueError, "inf or NaN"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()
