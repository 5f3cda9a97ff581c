import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from numbakern import Int8Linear
from tests.support import BOUNDS, random_codes

pytestmark = pytest.mark.usefixtures("backend")
DTYPES = st.sampled_from(list(BOUNDS))


@given(
    tokens=st.sampled_from([1, 2, 3, 4, 5, 7, 13, 133, 300]),
    rows=st.sampled_from([1, 3, 5, 17, 130, 515]),
    channels=st.sampled_from([1, 33, 63, 64, 65, 511, 513, 2049, 2880, 6200]),
    dtype=DTYPES,
    scale_dtype=DTYPES,
    int8=st.booleans(),
    biased=st.booleans(),
    seed=st.integers(0, 99),
)
def test_linear_and_its_gradient_match_float64(
    tokens, rows, channels, dtype, scale_dtype, int8, biased, seed
):
    torch.manual_seed(seed)
    codes, scales = random_codes(rows, channels)
    bias = torch.randn(rows) if biased else None
    layer = Int8Linear._sharing(codes, scales.to(scale_dtype), bias, torch.int8 if int8 else None)
    x = torch.randn(tokens, channels).to(dtype).requires_grad_()
    grad = torch.randn(tokens, rows).to(dtype)
    y = layer(x)
    (grad_x,) = torch.autograd.grad(y, x, grad)

    weight = codes.double() * layer.scales.double()[:, None]
    x = x.detach().double()
    grad = grad.double()
    expected = x @ weight.T + (bias if biased else 0)
    # An activation is off by at most half a step of its row's largest pair. Independent errors
    # stay within six deviations of their sum, and a deviation is a step over the root of 12.
    step = x.abs().amax(1, keepdim=True) * (
        2 / 127 if int8 else 0 if dtype is torch.float32 else 1 / 32767
    )
    rounding = 6 / 12**0.5 * step * weight.norm(dim=1)
    finfo = torch.finfo(dtype)
    slack = 1e-6 * (x.abs() @ weight.abs().T) + finfo.eps * (expected.abs() + finfo.tiny)
    assert y.dtype is dtype
    assert ((y - expected).abs() <= rounding + slack).all()
    slack = 1e-6 * (grad.abs() @ weight.abs()) + finfo.eps * ((grad @ weight).abs() + finfo.tiny)
    assert ((grad_x - grad @ weight).abs() <= slack).all()


def constant_layer(codes, scale, activation_dtype=None):
    codes = torch.tensor([codes], dtype=torch.int8)
    return Int8Linear._sharing(codes, torch.tensor([scale]), None, activation_dtype)


@pytest.mark.parametrize("activation_dtype", [None, torch.int8])
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("code", [127, -128])
def test_extreme_codes_neither_saturate_nor_overflow(code, tokens, dtype, activation_dtype):
    # On x86 without VNNI, two equal neighbours share 127 steps, so each is 64 / 63.5 of itself.
    rtol = 1 / 127 + 1e-6 if activation_dtype else 1e-6
    for width, scale in ((64, 0.5), (1 << 17, 2.0**-10)):
        y = constant_layer([code] * width, scale, activation_dtype)(
            torch.ones(tokens, width, dtype=dtype)
        )
        assert y.flatten().tolist() == pytest.approx([code * width * scale] * tokens, rel=rtol)


@pytest.mark.parametrize("dtype", BOUNDS)
def test_an_outlier_does_not_erase_its_neighbours(dtype):
    y = constant_layer([0] + [1] * 31, 1.0)(torch.tensor([1000] + [0.5] * 31, dtype=dtype))
    assert y.item() == pytest.approx(15.5, rel=0.03)


def test_float16_sums_do_not_overflow_on_the_way():
    assert constant_layer([127] * 64, 1 / 1024)(torch.full((64,), 16.0).half()).item() == 127


@pytest.mark.parametrize("activation_dtype", [None, torch.int8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inputs_up_to_the_stated_limit_are_right_and_larger_ones_never_finite_and_wrong(
    dtype, activation_dtype
):
    layer = constant_layer([-128] * 4096, 2.0**-20, activation_dtype)
    for size in (2e36 / 4096, 1e36):
        y = layer(torch.full((4096,), size, dtype=dtype)).item()
        assert y == pytest.approx(-size / 2, rel=0.02) or (size == 1e36 and y == -torch.inf)
