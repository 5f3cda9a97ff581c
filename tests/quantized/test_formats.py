"""Every weight format against its publisher's decoder. test_targets.py runs this for each CPU."""

import os

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from numbakern import QuantizedWeight
from numbakern.codegen import TARGET
from numbakern.quantized._compat import grid_of
from numbakern.quantized.formats import WEIGHT_FORMATS
from numbakern.quantized.formats.record import Apart, Factor
from numbakern.quantized.reference import dequantize
from synthetic.weights import random_stored, random_weight
from tests.support import IS_LONG

# Some names, or "all" for every format at every precision.
CHOSEN = os.environ.get("TEST_FORMATS", "all" if IS_LONG else "").split()
EVERY = list(WEIGHT_FORMATS) if CHOSEN in ([], ["all"]) else CHOSEN
GGUF = [name for name in EVERY if name in gguf.GGMLQuantizationType.__members__]
# To save compiling, these are only decoded. IQ2_S and IQ3_XXS stand for them in products.
NAMES = [name for name in EVERY if CHOSEN or name not in ("IQ2_XXS", "IQ2_XS", "IQ3_S")]
# Each pair compiles for seconds, and 16-bit activations meet every format in the same way.
WITH_WORDS = [
    name
    for name in NAMES
    if "all" in CHOSEN or name in ("Q8_0", "Q4_K", "Q6_K", "MXFP4", "FP8_block", "int8")
]
ROUNDINGS = [(name, None) for name in NAMES] + [(name, torch.int16) for name in WITH_WORDS]
QUICK = settings(max_examples=settings().max_examples // 4)


def widths(name):
    block = WEIGHT_FORMATS[name].block
    return st.sampled_from([1, 33, 256, 288, 513, 2880]).map(
        lambda width: -(-width // block) * block
    )


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("name", GGUF)
@QUICK
@given(data=st.data(), seed=st.integers(0, 99))
def test_any_bytes_decode_as_in_the_gguf_package(name, data, seed):
    format, channels = WEIGHT_FORMATS[name], data.draw(widths(name))
    size = format.stored(channels) * format.dtype.itemsize
    raw = torch.randint(256, (40, size), generator=torch.manual_seed(seed)).to(torch.uint8)
    expected = torch.tensor(gguf.dequantize(raw.numpy(), gguf.GGMLQuantizationType[name]))
    assert_same(dequantize(format, raw.view(format.dtype)), expected)
    assert_same(QuantizedWeight(name, raw.view(format.dtype)).dequantize(), expected)


@pytest.mark.parametrize("name", [name for name in EVERY if WEIGHT_FORMATS[name].grid])
def test_a_grids_record_has_the_size_of_its_points_and_their_largest_weight(name):
    format, points = WEIGHT_FORMATS[name], grid_of(name)
    assert len(points) == format.grid.size << sum(bits.width for bits in format.codes)
    assert max(points) == format.grid.largest


@pytest.mark.parametrize("name", [name for name in NAMES if name not in GGUF])
@QUICK
@given(data=st.data(), rows=st.sampled_from([1, 130]), seed=st.integers(0, 99))
def test_scales_that_lie_apart_decode_as_in_the_reference(name, data, rows, seed):
    torch.manual_seed(seed)
    codes, scales = random_stored(name, 2, rows, data.draw(widths(name)))
    codes.view(torch.uint8).random_(256)
    if scales.is_floating_point():
        scales = scales.to(data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.half])))
    expected = dequantize(WEIGHT_FORMATS[name], codes, scales)
    assert_same(QuantizedWeight(name, codes, scales).dequantize(), expected)
    assert_same(QuantizedWeight(name, list(codes), list(scales)).dequantize(), expected)


def activation_steps(x, name, activation_dtype):
    """Each activation's rounding step: its group's largest over the largest code."""
    if name.startswith("FP8") and activation_dtype is None and TARGET.has_bfloat16:
        return x.abs() * torch.finfo(torch.bfloat16).eps
    if not WEIGHT_FORMATS[name].codes or (name == "int8" and activation_dtype is not torch.int8):
        return torch.zeros_like(x)
    if name == "int8":
        return x.abs().amax(1, keepdim=True).expand_as(x) * 2 / 127
    groups = torch.nn.functional.pad(x, (0, -x.shape[1] % 32)).view(len(x), -1, 32)
    peaks = groups.abs().amax(2).repeat_interleave(32, 1)[:, : x.shape[1]]
    return peaks / (32767 if activation_dtype is torch.int16 else 127)


@pytest.mark.parametrize(("name", "activation_dtype"), ROUNDINGS)
@QUICK
@given(
    data=st.data(),
    tokens=st.sampled_from([1, 2, 3, 5, 9, 140]),
    rows=st.sampled_from([1, 5, 33, 130, 515]),
    biased=st.booleans(),
    seed=st.integers(0, 99),
)
def test_linear_and_its_gradient_match_float64(
    name, activation_dtype, data, tokens, rows, biased, seed
):
    torch.manual_seed(seed)
    channels = data.draw(widths(name))
    weight, exact = random_weight(name, rows, channels, activation_dtype=activation_dtype)
    x = (torch.randn(tokens, channels) * torch.randn(channels).exp()).requires_grad_()
    bias, grad = torch.randn(rows) if biased else None, torch.randn(tokens, rows)
    y = linear(x, weight, bias)
    (grad_x,) = torch.autograd.grad(y, x, grad)

    x, grad = x.detach().double(), grad.double()
    expected = x @ exact.T + (bias if biased else 0)
    # Independent errors stay within six deviations of their sum, each a step over the root of 12.
    rounding = (
        6 * (activation_steps(x, name, activation_dtype).square() @ exact.square().T / 12).sqrt()
    )
    # A zero or minimum is taken off after the sum, so float32's error follows the largest weight.
    slack = 1e-6 * (x.abs().sum(1, keepdim=True) * exact.abs().amax(1) + expected.abs())
    assert ((y - expected).abs() <= rounding + slack).all()
    assert ((grad_x - grad @ exact).abs() <= 1e-6 * (grad.abs() @ exact.abs())).all()


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("FP8")])
@pytest.mark.parametrize("tokens", [1, 9])
def test_every_fp8_number_is_multiplied_exactly(name, tokens):
    numbers = torch.arange(256).to(torch.uint8).view(torch.float8_e4m3fn)
    codes = numbers.view(torch.uint8).diag().view(numbers.dtype)
    weight = QuantizedWeight(name, codes, torch.ones(WEIGHT_FORMATS[name].scales_shape(256, 256)))
    x = torch.arange(1.0, 257).expand(tokens, -1)
    assert_same(linear(x, weight), x * numbers.float())


def extreme_stored(format):
    """Rows of 4,096 weights that each repeat one byte, under scales of 1."""
    fills = [0x00, 0xFF, 0x7F, 0x80, 0x77, 0x88] if format.codes else [0x7E, 0xFE, 0x01, 0x80]
    if format.grid:  # whose largest points may have any code
        fills = range(256)
    blocks = torch.tensor(fills, dtype=torch.uint8)[:, None, None]
    blocks = blocks.repeat(1, 4096 // format.block, format.block_bytes)
    for factor in (format.scale, format.minimum):
        if isinstance(factor, Factor):
            one = [128] if factor.is_exponent else [0x00, 0x3C]
            blocks[..., factor.byte : factor.byte + len(one)] = torch.tensor(one)
    codes = blocks.flatten(1).view(format.dtype)
    if not isinstance(format.scale, Apart):
        return codes, None
    ones = torch.ones(format.scales_shape(len(fills), 4096))
    return codes, (128 * ones).to(torch.uint8) if format.scale.is_exponent else ones


# int8 has its own in test_properties.py, and plain floats have no codes.
@pytest.mark.parametrize(
    ("name", "activation_dtype"),
    [(n, r) for n, r in ROUNDINGS if n != "int8" and WEIGHT_FORMATS[n].scale],
)
def test_extreme_codes_neither_saturate_nor_overflow(name, activation_dtype):
    stored = extreme_stored(WEIGHT_FORMATS[name])
    weight = QuantizedWeight(name, *stored, activation_dtype=activation_dtype)
    exact = dequantize(WEIGHT_FORMATS[name], *stored).double()
    for tokens in (2, 10):
        x = torch.tensor([1.0, -1.0] * (tokens // 2))[:, None].expand(-1, 4096)
        slack = 1e-5 * 4096 * exact.abs().amax(1).clamp(min=1)
        assert ((linear(x, weight) - x.double() @ exact.T).abs() <= slack).all()


@pytest.mark.parametrize("name", [name for name in ("Q4_K", "Q8_0", "BF16") if name in NAMES])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("tokens", [3, 9])
def test_nothing_crosses_tokens(name, poison, tokens):
    (weight, _), x = random_weight(name, 40, 512), torch.randn(tokens, 512)
    x[2] = 0
    clean = linear(x, weight)
    x[1, 300] = poison
    y = linear(x, weight)
    assert torch.equal(y[::2], clean[::2])
    assert not y[2].any()
    assert not y[1].isfinite().any()
