import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from numbakern.optim import FusedAdamW, step_in_backward

X = torch.linspace(-1, 1, 24).view(3, 8)


@pytest.fixture
def model():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8))
    model[2].weight = model[0].weight
    return model


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("checkpointed", [False, True])
def test_same_bits_as_stepping_afterwards(model, checkpointed):
    models = model.bfloat16(), copy.deepcopy(model)
    for net in models:
        groups = [{"params": net[:3].parameters()}, {"params": net[3].parameters(), "lr": 0.02}]
        optimizer = FusedAdamW(groups, lr=0.1, stochastic_rounding=True)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        handle = step_in_backward(optimizer) if net is model else None
        for step in range(5):
            if handle and step == 3:
                handle.remove()
            hidden = net[:3](X.bfloat16())
            y = checkpoint(net[3], hidden, use_reentrant=True) if checkpointed else net[3](hidden)
            y.square().sum().backward()
            assert {p.grad is None for p in net.parameters()} == {net is model and step < 3}
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    assert_close(*(net.state_dict() for net in models), rtol=0, atol=0)


def test_a_second_backward_pass_is_refused_before_it_changes_anything(model):
    optimizer = FusedAdamW(model.parameters())
    step_in_backward(optimizer)
    model[0](X).sum().backward()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match="second backward pass"):
        model(X).sum().backward()  # whose first gradients are of parameters not yet updated
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    optimizer.step()
    model(X).sum().backward()
    assert not torch.equal(model[3].bias, before["3.bias"])


def test_a_scaler_is_refused_before_it_changes_anything(model):
    step_in_backward(optimizer := FusedAdamW(model.parameters()))
    before, scaler = copy.deepcopy(model.state_dict()), torch.amp.GradScaler("cpu")
    scaler.scale(model(X).sum()).backward()
    with pytest.raises(RuntimeError, match="GradScaler"):
        scaler.step(optimizer)
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_what_it_cannot_honour_is_refused(model):
    with pytest.raises(ValueError, match="all gradients at once"):
        step_in_backward(FusedAdamW(model.parameters(), max_grad_norm=1.0))
    with pytest.raises(TypeError, match="fuse"):
        step_in_backward(torch.optim.AdamW(model.parameters()))
    optimizer = FusedAdamW(model.parameters())
    step_in_backward(optimizer)
    with pytest.raises(RuntimeError, match="already"):
        step_in_backward(optimizer)


def reentrant(function, x):
    return checkpoint(function, x, use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    "forward",
    [
        lambda net, x: reentrant(net[2], reentrant(net[0], x)),
        lambda net, x: net[3](net[2](reentrant(net[0], x))),
        lambda net, x: reentrant(net[2], net[0](x)),
        lambda net, x: reentrant(lambda y: reentrant(net, reentrant(net, y)), x),
    ],
    ids=["both inside", "first inside", "last inside", "nested"],
)
def test_a_weight_that_reentrant_checkpoints_share_gets_torchs_result(model, forward):
    twin = copy.deepcopy(model)
    ours, theirs = FusedAdamW(model.parameters(), 0.1), torch.optim.AdamW(twin.parameters(), 0.1)
    step_in_backward(ours)
    for step in range(3):
        for net in (model, twin):
            forward(net, X.clone().requires_grad_()).square().sum().backward()
        theirs.step()
        theirs.zero_grad()
        if step:  # the first pass waits for step()
            assert_close(model.state_dict(), twin.state_dict())
        with pytest.raises(RuntimeError, match="second backward pass"):
            model(X).sum().backward()
        ours.step()
        assert_close(model.state_dict(), twin.state_dict())


def test_other_checkpoints_still_free_each_gradient_at_once(model):
    step_in_backward(optimizer := FusedAdamW(model.parameters()))
    checkpoint(model, X, use_reentrant=False).sum().backward()
    optimizer.step()
    hidden, before, seen = model[0](X), model[3].weight.clone(), []
    hidden.register_hook(lambda _: seen.append(torch.equal(model[3].weight, before)))
    checkpoint(model[3], hidden, use_reentrant=False).sum().backward()
    assert seen == [False]


def test_a_shared_weight_in_a_checkpoint_that_comes_later_is_refused(model):
    step_in_backward(optimizer := FusedAdamW(model.parameters()))
    model(X).sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="reentrant checkpoints have just been turned on"):
        model[2](reentrant(model[0], X.clone().requires_grad_())).sum().backward()


def test_removing_it_after_the_first_pass_loses_no_gradient(model):
    expected = torch.autograd.grad(model(X).sum(), list(model.parameters()))
    handle = step_in_backward(FusedAdamW(model.parameters()))
    model(X).sum().backward()
    handle.remove()
    assert_close([param.grad for param in model.parameters()], expected)
