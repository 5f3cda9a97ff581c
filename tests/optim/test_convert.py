import pytest
import torch
from torch.testing import assert_close

from numbakern.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedRMSprop, FusedSGD, fuse
from tests.support import parameter, torch_writes, train, twins


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [FusedAdam, FusedAdamW, FusedSGD, FusedAdagrad, FusedRMSprop])
def test_state_hooks_and_an_earlier_scheduler_carry_on(kind):
    params, calls = [parameter(70)], []
    copies = twins(params)
    for tensors in (copies, params):
        optimizer = kind._torch_class(tensors, lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        optimizer.register_step_post_hook(lambda stepped, *_: calls.append(type(stepped)))
        for step in range(4):
            if step == 2 and tensors is params:
                assert fuse(optimizer) is optimizer
            train(optimizer, 1, step)
            scheduler.step()
    assert_close(params, copies)
    assert calls == [kind._torch_class] * 6 + [kind] * 2
    assert not torch_writes(optimizer.step)


def test_one_made_with_fused_is_unscaled_by_the_scaler():
    param, scaler = parameter(5), torch.amp.GradScaler("cpu")
    optimizer = fuse(torch.optim.Adam([param], fused=True))
    optimizer.zero_grad()
    scaler.scale(param.sum()).backward()
    scaler.step(optimizer)
    assert_close(optimizer.state[param]["exp_avg"], torch.full((5,), 0.1))


def test_through_accelerates_wrapper_and_with_options():
    from accelerate import Accelerator

    wrapped = Accelerator(cpu=True).prepare(torch.optim.AdamW([parameter(4, grad=1.0)]))
    assert fuse(wrapped, max_grad_norm=1.0) is wrapped
    wrapped.step()
    assert wrapped.optimizer.grad_norm == 2


@pytest.mark.parametrize("kind", [torch.optim.Adadelta, type("Mine", (torch.optim.Adam,), {})])
def test_other_optimizers_are_refused(kind):
    with pytest.raises(TypeError, match=f"cannot fuse {kind.__name__}"):
        fuse(kind([parameter(1)]))


def test_a_bad_option_leaves_the_optimizer_torchs():
    optimizer = torch.optim.SGD([parameter(1)])
    with pytest.raises(ValueError, match="max_grad_norm"):
        fuse(optimizer, max_grad_norm=-1)
    assert type(optimizer) is torch.optim.SGD
