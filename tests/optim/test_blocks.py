"""state_dtype=torch.int8."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from numbakern.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedSGD, fuse
from tests.optim.test_properties import LAYOUT, LAYOUTS
from tests.optim.test_saving import through_a_file
from tests.support import parameter, train, twins

INT8 = {"state_dtype": torch.int8}
SHAPES = [(4096,), (70_001,), (257, 16), (17, 256), (9, 600), (8, 6, 9, 11)]


def per_block(values, reduce):
    """Each element's block, reduced."""
    rows = values.reshape(len(values) if values.dim() > 1 else 1, -1)
    return torch.cat([reduce(b).expand_as(b) for b in rows.split(256, 1)], 1).view(values.shape)


def decoded(state, slot):
    """By the formula in docs/formats.md."""
    codes, scales = state[f"{slot}_codes"].long() % 256, state[f"{slot}_scales"].double()
    scale = scales.repeat_interleave(256, 1)[:, : codes.numel() // len(scales)].view(codes.shape)
    is_signed = scale < 0
    n, low = (
        torch.where(is_signed, codes % 128, codes),
        torch.where(is_signed, -15.0, -31.0).double(),
    )
    size = scale.abs() * 2**low * (2.0 ** (n // 8).double() * (1 + n % 8 / 8) - 1)
    return torch.where(is_signed & (codes >= 128), -size, size)


def assert_within_a_code(state, slot, exact):
    """Neighbours are an eighth apart, or near zero 2**-18 of a scale under twice the top."""
    top = per_block(exact.abs(), lambda block: block.amax(1, keepdim=True))
    floor = 2.0**-17 if (exact < 0).any() else 2.0**-33
    assert ((decoded(state, slot) - exact).abs() <= exact.abs() / 8 + top * floor).all()


@given(
    shape=st.sampled_from(SHAPES),
    layouts=st.tuples(LAYOUT, LAYOUT),
    size=st.sampled_from([1e-9, 1.0, 1e12]),
    seed=st.integers(0, 99),
)
def test_a_step_is_torchs_on_the_decoded_state_and_is_stored_within_a_code(
    shape, layouts, size, seed
):
    torch.manual_seed(seed)
    param = LAYOUTS[layouts[0]](torch.randn(shape))
    exact = param.double()
    ours, theirs = FusedAdam([param], 0.1, **INT8), torch.optim.Adam([exact], 0.1)
    for _ in range(3):
        param.grad = LAYOUTS[layouts[1]](size * torch.randn(shape) * torch.randn(shape).exp())
        exact.grad = param.grad.double()
        ours.step()
        theirs.step()
        assert_close(param, exact.float())
        for slot in ("exp_avg", "exp_avg_sq"):
            assert_within_a_code(ours.state[param], slot, theirs.state[exact][slot])
            theirs.state[exact][slot].copy_(decoded(ours.state[param], slot))


def test_it_takes_two_bytes_and_small_tensors_stay_in_float():
    large, *small = params = [parameter(100, 768), parameter(4095), parameter(1000, 8)]
    (optimizer := FusedAdamW(params, **INT8)).step()
    assert sum(t.nbytes for t in optimizer.state[large].values()) < 2.02 * large.numel()
    assert [optimizer.state[param]["exp_avg"].dtype for param in small] == [torch.float32] * 2


def test_a_second_moment_decays_beside_one_that_does_not_and_never_to_zero():
    param = parameter(200, 256, grad=1.0)
    param.grad[:, 1] = 1e-9
    optimizer = FusedAdam([param], **INT8)
    for _ in range(1001):
        optimizer.step()
        param.grad[:, 1:] = 0
    moment = decoded(optimizer.state[param], "exp_avg_sq")
    assert moment[:, 2:].mean().item() == pytest.approx(1e-3 * 0.999**1000, rel=0.01)
    assert moment[:, 0].mean().item() == pytest.approx(1 - 0.999**1001, rel=0.05)
    assert (moment > 0).all()


def test_it_resumes_bit_for_bit_at_any_thread_count_and_in_another_layout(set_threads):
    whole = [parameter(70_001), parameter(16, 8, 7, 7), parameter(5)]
    resumed = twins(whole)
    set_threads(1)
    train(unbroken := FusedAdamW(whole, seed=3, **INT8), 6)
    set_threads(5)
    train(first := FusedAdamW(resumed, seed=3, **INT8), 3)
    saved = through_a_file(first.state_dict())
    assert saved["param_groups"][0]["numbakern_format"] == 2
    resumed[1].data = resumed[1].data.to(memory_format=torch.channels_last)
    (second := FusedAdamW(resumed)).load_state_dict(saved)
    train(second, 3, first=3)
    states = second.state_dict()["state"], unbroken.state_dict()["state"]
    assert_close((resumed, states[0]), (whole, states[1]), rtol=0, atol=0)


@pytest.mark.parametrize("how", ["load", "fuse"])
def test_torchs_float_state_is_coded_and_can_be_decoded_again(how):
    param = parameter(20, 300)
    train(theirs := torch.optim.Adam([param], betas=(0.5, 0.5)), 3)
    floats = copy.deepcopy(theirs.state[param])
    if how == "load":
        (ours := FusedAdam([param], **INT8)).load_state_dict(theirs.state_dict())
    else:
        ours = fuse(theirs, **INT8)
    ours.param_groups[0]["betas"] = (1 - 1e-9, 1 - 1e-9)  # so that a step leaves the moments
    param.grad.zero_()
    ours.step()
    coded = dict(ours.state[param])
    fuse(ours, state_dtype=None).step()
    assert (ours.state[param].keys(), "exp_avg" in coded) == (floats.keys(), False)
    for slot in ("exp_avg", "exp_avg_sq"):
        assert_within_a_code(coded, slot, floats[slot].double())
        assert_close(ours.state[param][slot], decoded(coded, slot).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("kind", "arguments"), [(FusedAdam, {}), (FusedSGD, {"momentum": 0.9}), (FusedAdagrad, {})]
)
def test_torchs_optimizers_fail_on_the_codes(kind, arguments):
    params = [parameter(4096)]
    (ours := kind(params, **arguments, **INT8)).step()
    kind(params).load_state_dict(ours.state_dict())
    with pytest.raises((KeyError, AttributeError)):
        (theirs := kind._torch_class(params)).load_state_dict(ours.state_dict())
        theirs.step()


def test_adagrads_first_sum_is_coded():
    param = parameter(4096)
    optimizer = FusedAdagrad([param], initial_accumulator_value=0.75, **INT8)
    assert_close(decoded(optimizer.state[param], "sum"), torch.full((4096,), 0.75).double())


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_a_nonfinite_moment_is_not_hidden_and_stays_in_its_block(poison):
    param = parameter(4096)
    optimizer = FusedAdam([param], **INT8)
    param.grad[300] = poison
    optimizer.step()
    train(optimizer, 1)
    assert param.isnan().nonzero().flatten().tolist() == list(range(256, 512))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda state: state.pop("exp_avg_scales"), r"lacks \['exp_avg_scales'\]"),
        (lambda state: state.update(exp_avg_scales=torch.ones(1, 3)), "exp_avg_scales of"),
        (lambda state: state.update(exp_avg_codes=torch.ones(4096)), "another optimizer's loader"),
        (lambda state: state.update(exp_avg=torch.ones(4096)), "both in float and in 8 bits"),
    ],
)
def test_codes_that_are_not_whole_are_refused(spoil, message):
    (optimizer := FusedAdam([parameter(4096)], **INT8)).step()
    spoil((saved := copy.deepcopy(optimizer.state_dict()))["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)


def test_it_trains_like_float_state():
    x = torch.randn(512, 64)
    target = (x @ torch.randn(64, 64) / 8).tanh() + 0.3 * torch.randn(512, 64)

    def final_loss(**options):
        torch.manual_seed(1)
        weights = [(torch.randn(64, 64) / 8).requires_grad_() for _ in range(2)]
        optimizer = FusedAdamW(weights, lr=1e-3, **options)
        for _ in range(300):
            optimizer.zero_grad()
            loss = ((x @ weights[0]).tanh() @ weights[1] - target).square().mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    assert final_loss(**INT8) == pytest.approx(final_loss(), rel=0.02)
