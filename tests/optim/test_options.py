import copy

import pytest
import torch
from torch.testing import assert_close

from numbakern.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedSGD
from tests.support import parameter, train, twins

BF16 = torch.bfloat16


@pytest.mark.parametrize("limit", [0.5, 1e6])
@pytest.mark.parametrize("kind", [FusedAdam, FusedSGD, FusedAdagrad])
def test_clipping_equals_torchs_over_all_groups_and_writes_no_gradient(kind, limit):
    params = [parameter(300), parameter(4, 5), parameter(3, dtype=torch.complex64)]
    params[1].grad = torch.randn(5, 4).T
    copies, grads = twins(params), [param.grad.clone() for param in params]
    ours = kind(
        [{"params": params[:1]}, {"params": params[1:]}], weight_decay=0.1, max_grad_norm=limit
    )
    theirs = kind._torch_class(copies, weight_decay=0.1)
    norm = torch.nn.utils.clip_grad_norm_(copies, limit)
    for optimizer in (ours, theirs) * 2:
        optimizer.step()
    assert_close((params, ours.grad_norm), (copies, norm))
    assert_close([param.grad for param in params], grads, rtol=0, atol=0)


@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", [0, 1])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_nonfinite_step_leaves_everything(poison, where, steps):
    params = [parameter(70), parameter(3, dtype=torch.complex64)]
    optimizer = FusedAdamW(params, skip_nonfinite=True)
    train(optimizer, steps)
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    params[where].grad[-1] = poison
    optimizer.step()
    assert_close((params, optimizer.state_dict()["state"]), before, rtol=0, atol=0)
    assert not optimizer.grad_norm.isfinite()
    train(optimizer, 1)
    assert optimizer.state[params[0]]["step"] == steps + 1


@pytest.mark.parametrize(("dtype", "huge"), [(torch.float32, 1e30), (torch.float64, 1e200)])
def test_huge_finite_gradients_are_not_skipped(dtype, huge):
    param = parameter(9, dtype=dtype, value=0.0)
    param.grad.fill_(huge)
    FusedSGD([param], lr=1, skip_nonfinite=True).step()
    assert torch.equal(param, -param.grad)


def test_master_weights_keep_small_updates_in_ten_bytes():
    param = parameter(8, dtype=BF16, value=1.0, grad=1.0)
    optimizer = FusedAdam([param], lr=1e-3, master_weights=True)
    for _ in range(100):
        optimizer.step()
    assert torch.equal(param, torch.full_like(param, 0.9))
    assert sum(t.itemsize for key, t in optimizer.state[param].items() if key != "step") == 10


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize("written", [0.0, -0.0, 3.0, "largest"])
def test_an_outside_write_wins_over_the_master(dtype, written):
    param = parameter(4096, dtype=dtype)
    optimizer = FusedSGD([param], lr=0.01, master_weights=True)
    train(optimizer, 3)
    param.data.fill_(torch.finfo(dtype).max if written == "largest" else written)
    expected = param.detach().clone()
    param.grad.zero_()
    optimizer.step()
    assert_close(param.detach(), expected, rtol=torch.finfo(dtype).eps, atol=0)
    assert param.isfinite().all()


@pytest.mark.parametrize("option", ["master_weights", "stochastic_rounding"])
def test_any_nan_stays_nan(option):
    param = parameter(64, dtype=BF16)
    param.grad, param.grad_dtype = None, torch.float32
    param.grad = torch.tensor([0x7FFFFFFF, -1] * 32, dtype=torch.int32).view(torch.float32)
    FusedSGD([param], **{option: True}).step()
    assert param.isnan().all()


@pytest.mark.parametrize("clip", [None, 1.0])
def test_any_nan_stays_nan_in_plain_bfloat16(clip):
    narrow, wide = parameter(64, dtype=BF16), parameter(1)
    wide.grad = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    if not clip:
        narrow.grad = torch.tensor([0x7FFF, -1] * 32, dtype=torch.int16).view(BF16)
    FusedAdam([narrow, wide], max_grad_norm=clip).step()
    assert narrow.isnan().all()


def test_noise_depends_on_seed_and_parameter_and_not_on_torchs_generator():
    def run(seed):
        params = [parameter(500, dtype=BF16, value=1.0, grad=1.0) for _ in range(2)]
        before = torch.get_rng_state()
        FusedSGD(params, lr=1e-3, stochastic_rounding=True, seed=seed).step()
        assert torch.equal(torch.get_rng_state(), before)
        return params

    assert_close(run(1), run(1), rtol=0, atol=0)
    assert not torch.equal(run(1)[0], run(2)[0])
    assert not torch.equal(*run(1))


def test_bfloat16_moments_under_float32_still_decay():
    param = parameter(20_000, grad=1.0)
    optimizer = FusedAdam([param], state_dtype=BF16)
    for _ in range(501):
        optimizer.step()
        param.grad.zero_()
    moment = optimizer.state[param]["exp_avg_sq"]
    assert moment.dtype is BF16
    assert moment.double().mean().item() == pytest.approx(1e-3 * 0.999**500, rel=0.005)


def test_float32_gradients_on_bfloat16_parameters():
    param = parameter(70, dtype=BF16)
    param.grad, param.grad_dtype = None, torch.float32
    param.grad = torch.randn(70)
    optimizer = FusedAdam([param], state_dtype=torch.float32, max_grad_norm=1e9)
    optimizer.step()
    assert_close(optimizer.state[param]["exp_avg"], 0.1 * param.grad)


@pytest.mark.parametrize(
    "option",
    [{"master_weights": True}, {"stochastic_rounding": True}, {"state_dtype": torch.float32}],
)
def test_options_that_torchs_update_cannot_honour_raise(option):
    dense, elsewhere = parameter(4, dtype=BF16), torch.empty(4, dtype=BF16, device="meta")
    elsewhere.grad, before = torch.empty_like(elsewhere), dense.detach().clone()
    with pytest.raises(ValueError, match=f"{next(iter(option))} needs the CPU kernel"):
        FusedSGD([dense, elsewhere], lr=1, momentum=0.9, **option).step()
    assert torch.equal(dense, before)


@pytest.mark.parametrize(
    "options",
    [
        {"max_grad_norm": 0},
        {"max_grad_norm": float("nan")},
        {"state_dtype": torch.float16},
        {"seed": 1.5},
        {"master_weights": "yes"},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        FusedAdam([parameter(1)], **options)
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        FusedAdam([{"params": [parameter(1)], **options}])


def test_options_that_cannot_apply_are_refused():
    with pytest.raises(ValueError, match="cover all groups"):
        FusedAdam([{"params": [parameter(1)], "max_grad_norm": 1}, {"params": [parameter(1)]}])
    with pytest.raises(ValueError, match="use master_weights"):
        FusedAdam([parameter(1, dtype=torch.float16)], stochastic_rounding=True).step()


def test_both_remedies_converge_where_plain_bfloat16_stalls():
    x = torch.randn(512, 32)
    target = (x @ torch.randn(32, 16)).tanh() + 0.3 * torch.randn(512, 16)

    def final_loss(dtype, **options):
        torch.manual_seed(1)
        weights = [
            torch.randn(shape).mul(0.5).bfloat16().to(dtype).requires_grad_()
            for shape in ((32, 64), (64, 16))
        ]
        optimizer = FusedAdamW(weights, lr=6e-4, **options)
        for _ in range(400):
            optimizer.zero_grad()
            loss = ((x @ weights[0].float()).tanh() @ weights[1].float() - target).square().mean()
            loss.backward()
            optimizer.step()
        return loss.item()

    exact = final_loss(torch.float32)
    assert final_loss(BF16) > 1.1 * exact
    assert final_loss(BF16, master_weights=True) == pytest.approx(exact, rel=0.01)
    assert final_loss(BF16, stochastic_rounding=True) == pytest.approx(exact, rel=0.01)
