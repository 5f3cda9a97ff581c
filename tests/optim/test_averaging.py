import copy

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from numbakern.optim import FusedAdagrad, FusedAdamW, FusedSGD, fuse, step_in_backward
from tests.support import parameter, torch_writes, train

BF16 = torch.bfloat16


def torchs_average(params, decay):
    model = torch.nn.ParameterList(params)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay))
    return average.parameters, lambda: average.update_parameters(model)


@pytest.mark.parametrize("kind", [FusedAdamW, FusedAdagrad])
def test_it_follows_swa_utils_through_idle_late_frozen_and_sparse_parameters(kind):
    params = [parameter(70), parameter(9), parameter(5), parameter(4), parameter(6, 3)]
    params.append(parameter(3, dtype=torch.complex64))
    params.append(torch.nn.Parameter(torch.randn(4, 6)[:, ::2]))
    steady, idle, late, frozen, table, *_ = params
    optimizer, (expected, update) = kind(params, 0.1, ema_decay=0.8), torchs_average(params, 0.8)
    for step in range(7):
        for param in params:
            param.grad = torch.randn_like(param)
        frozen.grad = None
        idle.grad, late.grad = None if step % 2 else idle.grad, late.grad if step > 2 else None
        if kind is FusedAdagrad:
            table.grad = (table.grad * (torch.arange(6) == step)[:, None]).to_sparse(1)
        optimizer.step()
        update()
    assert not torch.allclose(steady, next(expected()))
    with optimizer.averaged():
        assert_close(params, list(expected()))


def test_it_is_kept_in_the_same_pass_and_from_the_master():
    narrow = parameter(999, dtype=BF16)
    wide = torch.nn.Parameter(narrow.detach().float())
    ours, plain = FusedAdamW([narrow], master_weights=True, ema_decay=0.999), FusedAdamW([wide])
    expected, update = torchs_average([wide], 0.999)
    for step in range(30):
        train(ours, 1, step)
        train(plain, 1, step)
        update()
    assert_close(ours.state[narrow]["ema"], next(expected()), rtol=1e-6, atol=1e-7)
    assert torch.equal(ours.master_weight(narrow), wide)
    assert not torch_writes(ours.step)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_that_of_a_large_idle_tensor_follows_its_master(dtype):
    param = parameter(700, 999, dtype=dtype)
    optimizer, masters = FusedAdamW([param], master_weights=True, ema_decay=0.5), []
    for step in range(2):
        train(optimizer, 1, step)
        masters.append(optimizer.master_weight(param))
    optimizer.zero_grad()
    optimizer.step()
    assert_close(
        optimizer.state[param]["ema"], masters[0].lerp(masters[1], 0.75), rtol=1e-6, atol=1e-7
    )


def test_without_a_master_it_follows_the_rounded_weights():
    param = parameter(70, dtype=BF16, value=1.0, grad=1.0)
    optimizer = FusedSGD([param], lr=1e-4, ema_decay=0.5)
    for _ in range(9):
        optimizer.step()
    assert torch.equal(optimizer.state[param]["ema"], torch.ones(70))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32])
def test_master_weight_is_a_copy_that_sees_outside_writes(dtype):
    param = parameter(70, dtype=dtype, value=1.0, grad=1.0)
    optimizer = FusedSGD([param], lr=1e-4, master_weights=True)
    assert torch.equal(optimizer.master_weight(param), torch.ones(70))
    optimizer.step()
    optimizer.master_weight(param).zero_()
    assert torch.equal(optimizer.master_weight(param), torch.ones(70) - 1e-4)
    param.data.zero_()
    assert not optimizer.master_weight(param).any()
    with pytest.raises(ValueError, match="not one of this optimizer's"):
        optimizer.master_weight(param.detach())


def test_swapping_and_saving_leave_the_run_as_it_was():
    options = {"lr": 0.1, "master_weights": True, "ema_decay": 0.9}
    whole = parameter(70, dtype=BF16)
    broken = copy.deepcopy(whole)
    train(unbroken := FusedAdamW([whole], **options), 6)
    train(first := FusedAdamW([broken], **options), 3)
    with pytest.raises(RuntimeError, match="call step outside"), first.averaged():
        assert torch.equal(broken, first.state[broken]["ema"].to(BF16))
        first.step()
    assert first.state_dict()["param_groups"][0]["numbakern_format"] == 2
    (second := FusedAdamW([broken])).load_state_dict(first.state_dict())
    train(second, 3, first=3)
    assert_close((broken, second.state[broken]), (whole, unbroken.state[whole]), rtol=0, atol=0)


def test_it_can_start_late_change_its_decay_and_stop():
    param = parameter(3, value=0.0, grad=-1.0)
    (optimizer := fuse(torch.optim.SGD([param], lr=1))).step()
    with pytest.raises(RuntimeError, match="keeps no average"), optimizer.averaged():
        pass
    fuse(optimizer, ema_decay=0.9).step()
    optimizer.param_groups[0]["ema_decay"] = 0.75
    optimizer.step()
    assert optimizer.state[param]["ema"].tolist() == [2.25] * 3
    optimizer.param_groups[0]["ema_decay"] = 7
    with pytest.raises(ValueError, match="ema_decay is 7"):
        optimizer.step()
    fuse(optimizer, ema_decay=None).step()
    assert (param.tolist(), optimizer.state[param]) == ([4] * 3, {})


def test_stepping_in_backward_moves_each_average_once():
    params = [torch.nn.Parameter(torch.randn(5)) for _ in range(2)]
    optimizer = FusedAdamW(params, lr=0.1, ema_decay=0.5)
    expected, update = torchs_average(params, 0.5)
    step_in_backward(optimizer)
    for step in range(4):
        sum(param.square().sum() for param in params[: 2 - step % 2]).backward()
        optimizer.step()
        update()
    assert_close([optimizer.state[param]["ema"] for param in params], list(expected()))
