import pytest
import torch
from torch.testing import assert_close

from numbakern.optim import FusedAdagrad, FusedAdamW, FusedSGD
from numbakern.optim._compat import HANDLES_SCALER
from tests.support import parameter, twins


def scaled_step(scaler, optimizer, params, grad):
    optimizer.zero_grad()
    scaler.scale(sum((param.float() * grad).sum() for param in params)).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("limit", [None, 2.0**-10])
@pytest.mark.parametrize("kind", [FusedAdamW, FusedSGD, FusedAdagrad])
def test_float16_trains_as_without_a_scaler_and_skips_an_overflow(kind, limit):
    params = [parameter(70, dtype=torch.float16), parameter(70)]
    copies, scaler = twins(params), torch.amp.GradScaler("cpu")
    ours, plain = (kind(p, lr=0.5, max_grad_norm=limit) for p in (params, copies))
    for grad in (2.0**-8, 4.0, 2.0**-9):
        scaled_step(scaler, ours, params, grad)
        if grad < 1:
            for copy in copies:
                copy.grad.fill_(grad)
            plain.step()
        assert_close((params, ours.grad_norm), (copies, plain.grad_norm), rtol=0, atol=0)
    assert scaler.get_scale() == 2**15


def test_a_gradient_too_small_for_float16_counts_even_after_a_refused_step():
    param, scaler = parameter(3, dtype=torch.float16, value=0.0), torch.amp.GradScaler("cpu")
    optimizer = FusedSGD([param], lr=2.0**20, stochastic_rounding=True)
    with pytest.raises(ValueError, match="use master_weights"):
        scaled_step(scaler, optimizer, [param], 2.0**-30)
    optimizer.param_groups[0]["stochastic_rounding"] = False
    scaled_step(scaler, optimizer, [param], 2.0**-30)
    assert param.tolist() == [-(2.0**-10)] * 3


def test_other_gradients_are_left_to_the_scaler_so_that_lightning_clips():
    frozen = torch.ones(3, dtype=torch.float16)
    optimizer = FusedAdamW([parameter(3), frozen])
    assert not getattr(optimizer, HANDLES_SCALER)
    frozen.grad = torch.ones_like(frozen)
    assert getattr(optimizer, HANDLES_SCALER)
