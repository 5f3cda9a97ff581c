"""Layouts, shared memory, and tensors that change between steps."""

import copy
import weakref

import pytest
import torch
from torch.testing import assert_close

from numbakern.optim import FusedAdam
from tests.support import parameter, twins


def test_skipped_columns_are_untouched():
    buffer = torch.ones(4, 10)
    param = buffer[:, ::2]
    param.grad = torch.ones(5, 4).T
    FusedAdam([param], lr=0.1).step()
    assert_close(buffer, torch.tensor([0.9, 1.0] * 5).expand(4, 10))


def test_channels_last_allocates_nothing_after_the_first_step():
    param = torch.randn(8, 16, 9, 9).to(memory_format=torch.channels_last)
    param.grad = torch.randn_like(param)
    optimizer = FusedAdam([param], max_grad_norm=1.0)
    optimizer.step()
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
        optimizer.step()
    assert max(event.cpu_memory_usage for event in profile.events()) < 100


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_steps_twice():
    param = parameter(100_000, value=1.0, grad=1.0)
    optimizer = FusedAdam([param, param], lr=0.1)
    optimizer.step()
    assert param.unique().tolist() == pytest.approx([0.8])
    assert optimizer.state[param]["step"] == 2


@pytest.mark.parametrize("aliasing", ["parameters", "own gradient", "another's gradient", "later"])
def test_overlapping_memory_gets_torchs_result(aliasing):
    results = []
    for kind in (FusedAdam, torch.optim.Adam):
        torch.manual_seed(0)
        buffer = torch.randn(150_000)
        params = [
            buffer[:100_000],
            buffer[50_000:] if aliasing == "parameters" else torch.randn(100_000),
        ]
        optimizer = kind(params, lr=0.1, weight_decay=0.5, eps=0.1, foreach=False)
        for step in range(4):
            params[0].grad = (
                buffer[7:100_007] if aliasing == "own gradient" else torch.randn(100_000)
            )
            is_aliased = aliasing == "another's gradient" or (aliasing, step) == ("later", 3)
            params[1].grad = params[0].detach() if is_aliased else torch.randn(100_000)
            optimizer.step()
        results.append(params)
    assert_close(*results)


def shrink(tensor):
    tensor.untyped_storage().resize_(8)


def set_data(tensor, data):
    tensor.data = data


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p, _: p.untyped_storage().resize_(0), "parameter 1 needs 80 bytes"),
        (lambda p, _: shrink(p.grad), "the gradient of parameter 1 needs"),
        (lambda _, state: shrink(state["exp_avg"]), "exp_avg of parameter 1 needs"),
        (lambda _, state: state["step"].untyped_storage().resize_(0), "step of parameter 1 needs"),
        (lambda p, _: set_data(p, torch.ones(99)), "but its gradient"),
        (lambda p, _: set_data(p, torch.ones(1).expand(4, 5)), "is expanded"),
        (lambda p, _: setattr(p, "grad", p.grad.to_sparse()), "does not support sparse"),
        (lambda _, state: state.update(exp_avg_sq=torch.ones(3)), "exp_avg_sq of parameter 1 is"),
        (
            lambda _, state: set_data(state["exp_avg"], state["exp_avg"].data[:2]),
            "exp_avg of parameter 1 is",
        ),
        (
            lambda _, state: state.update(exp_avg=torch.ones(4, 5, device="meta")),
            "its gradient or state is not",
        ),
        (lambda _, state: state.pop("exp_avg"), "lacks"),
    ],
)
def test_a_spoilt_tensor_is_refused_and_nothing_changes(spoil, message):
    good, bad = parameter(3), parameter(4, 5)
    optimizer = FusedAdam([{"params": [good]}, {"params": [bad]}])
    for _ in range(3):
        optimizer.step()
    before = copy.deepcopy((good, optimizer.state[good]))
    spoil(bad, optimizer.state[bad])
    with pytest.raises((RuntimeError, ValueError), match=message):
        optimizer.step()
    assert_close((good, optimizer.state[good]), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda p, _: p.share_memory_(),
        lambda p, _: set_data(p, p.data.T),
        lambda p, _: setattr(p, "grad", p.grad._neg_view()),
        lambda p, _: setattr(p, "grad", p.grad[:1].expand(6, 6)),
        lambda _, state: state["exp_avg"].share_memory_(),
        lambda _, state: state["exp_avg"].t_(),
        lambda _, state: state.update(exp_avg=state["exp_avg"].T),
        lambda _, state: state.update(step=torch.tensor(7)),
        lambda _, state: state["step"].fill_(9),
        lambda _, state: state.clear(),
    ],
)
def test_changes_between_steps_are_noticed(change):
    params = [parameter(6, 6)]
    copies = twins(params)
    for kind, (param,) in ((FusedAdam, params), (torch.optim.Adam, copies)):
        optimizer = kind([param], lr=0.1)
        for step in range(5):
            if step == 3:
                change(param, optimizer.state[param])
            optimizer.step()
    assert_close(params, copies)


def test_no_gradient_or_moment_is_kept_alive_and_storage_stays_resizable():
    params = [parameter(5), parameter(4, 5)]
    params[1].grad = torch.randn(5, 4).T
    optimizer = FusedAdam(params)
    for _ in range(3):
        optimizer.step()
    alive = [weakref.ref(t) for p in params for t in (p.grad, optimizer.state[p]["exp_avg"])]
    optimizer.zero_grad()
    optimizer.state.clear()
    assert [reference() for reference in alive] == [None] * 4
    params[0].untyped_storage().resize_(0)
