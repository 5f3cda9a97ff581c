"""Wrappers that inherit from the optimizer's class, and pass on what they do not find there."""

import copy

import pytest
import torch

from numbakern.optim import FusedSGD, fuse, step_in_backward
from tests.support import parameter


class Wrapper:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self):
        self.optimizer.step()

    def __getattr__(self, name):
        return getattr(self.optimizer, name)


@pytest.fixture(params=["LightningOptimizer", "_FabricOptimizer"])
def wrap(request):
    return lambda optimizer: type(request.param, (Wrapper, type(optimizer)), {})(optimizer)


@pytest.mark.parametrize("prepare", [lambda same: same, copy.deepcopy])
def test_the_norm_shows_through(wrap, prepare):
    wrapped = wrap(prepare(FusedSGD([parameter(4)], max_grad_norm=1.0)))
    assert wrapped.grad_norm is None
    wrapped.param_groups[0]["params"][0].grad = torch.ones(4)
    wrapped.step()
    assert wrapped.grad_norm == 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, FusedSGD])
def test_fuse_reaches_the_optimizer(wrap, kind):
    wrapped = fuse(wrap(kind([parameter(4, grad=1.0)])), max_grad_norm=1.0)
    wrapped.step()
    assert wrapped.grad_norm == 2


def test_step_in_backward_reaches_the_optimizer(wrap):
    param = torch.zeros(4, requires_grad=True)
    step_in_backward(wrapped := wrap(FusedSGD([param], lr=1)))
    for expected in (0, -2, -3):  # the first pass waits for step()
        param.sum().backward()
        assert param.tolist() == [expected] * 4
        wrapped.step()


def test_a_scale_that_the_step_would_miss_is_refused(wrap):
    param, scaler = parameter(4, dtype=torch.float16), torch.amp.GradScaler("cpu", 2.0)
    scaler.scale(param.float().sum()).backward()
    with pytest.raises(ValueError, match="unscale FP16"):
        scaler.step(wrap(FusedSGD([param])))
