"""Parameters that have a gradient at some steps only."""

import pytest
import torch
from torch.testing import assert_close

from numbakern.optim import FusedAdagrad, FusedAdamW, FusedSGD
from numbakern.optim.step import plan
from numbakern.optim.step.idle import PATIENCE
from tests.support import parameter, twins


@pytest.fixture
def examined(monkeypatch):
    """The numbers of the parameters that have been examined."""
    numbers, examine = [], plan.examine
    monkeypatch.setattr(plan, "examine", lambda m, *a: numbers.append(m.number) or examine(m, *a))
    return numbers


def step_without(optimizer, *idle):
    for number, param in enumerate(optimizer.param_groups[0]["params"]):
        param.grad = None if number in idle else torch.ones_like(param, dtype=param.grad_dtype)
    optimizer.step()


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(FusedAdamW, {}), (FusedSGD, {"momentum": 0.9, "dampening": 0.5}), (FusedAdagrad, {})],
)
def test_any_pattern_gets_torchs_result(kind, arguments):
    params = [parameter(n) for n in (70, 0, 9000, 1, 64, 5000)]
    params += [parameter(3, dtype=torch.complex64), parameter(5, dtype=torch.float64)]
    params.append(torch.randn(4, 6)[:, ::2])
    copies = twins(params)
    ours = kind([{"params": params[:2]}, {"params": params[2:]}], max_grad_norm=9.0, **arguments)
    theirs = kind._torch_class(copies, **arguments)
    for share in (0.5, 0.5, 0.9, 0.0, 0.2, 1.0) * 6:
        for param, copy in zip(params, copies, strict=True):
            copy.grad = torch.randn_like(copy) if torch.rand(()) < share else None
            param.grad = None if copy.grad is None else copy.grad.clone()
        versions = [param._version for param in params]
        ours.step()
        norm = torch.nn.utils.clip_grad_norm_(copies, 9.0)
        theirs.step()
        assert_close((params, ours.grad_norm), (copies, norm.float()))
        for param, version in zip(params, versions, strict=True):
            assert (param._version == version) == (param.grad is None)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("grad_dtype", [torch.bfloat16, torch.float32])
def test_nothing_is_examined_again(examined, grad_dtype):
    params = [parameter(3, n, dtype=torch.bfloat16) for n in range(1, 9)]
    for param in params:
        param.grad, param.grad_dtype = None, grad_dtype
    optimizer = FusedAdamW(params)
    for step in range(3):
        step_without(optimizer, step)
    examined.clear()
    for step in range(3, 16):
        step_without(optimizer, step % 8)
    step_without(optimizer)
    assert examined == []
    assert [optimizer.state[param]["step"] for param in params] == [15] * 8


def test_one_that_stays_idle_is_dropped_once(examined):
    optimizer = FusedSGD([parameter(3), parameter(3)])
    step_without(optimizer)
    examined.clear()
    for _ in range(3 * PATIENCE):
        step_without(optimizer, 1)
    assert examined == [0]


def test_a_spoilt_tensor_is_refused_only_when_it_has_a_gradient():
    params = [parameter(3), parameter(3), parameter(3)]
    optimizer = FusedAdamW(params)
    for idle in (0, 1, 2):
        step_without(optimizer, idle)
    optimizer.state[params[2]]["exp_avg"].untyped_storage().resize_(0)
    step_without(optimizer, 2)
    with pytest.raises(RuntimeError, match="exp_avg of parameter 2 needs"):
        step_without(optimizer, 0)


def test_a_gradient_that_returns_in_another_layout_is_noticed():
    params = [parameter(4, 4, value=0.0), parameter(3)]
    optimizer = FusedSGD(params, lr=1)
    for idle in (1, 0):
        step_without(optimizer, idle)
    params[0].grad, params[1].grad = torch.arange(16.0).view(4, 4).T, None
    optimizer.step()
    assert torch.equal(params[0], -1 - params[0].grad)
