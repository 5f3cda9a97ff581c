"""Optimizers that train together draw independent noise, and every run can still be repeated."""

import copy
import itertools

import pytest
import torch
from torch.testing import assert_close

from numbakern.optim import FusedAdam, FusedSGD, fuse, step_in_backward
from tests.support import parameter

BF16, SIZE = torch.bfloat16, 8192
HALF_WAY = {"lr": 2**-9, "stochastic_rounding": True}  # from 1 to the next bfloat16 below it


def ones(count, value=1.0):
    return [parameter(SIZE, dtype=BF16, value=value, grad=1.0) for _ in range(count)]


def assert_independent(tensors):
    """The correlation of independent tensors has a deviation of 1 / sqrt(SIZE)."""
    for pair in itertools.combinations(tensors, 2):
        correlation = torch.corrcoef(torch.stack(pair).detach().flatten(1).double())[0, 1]
        assert abs(correlation) < 5 / SIZE**0.5


def in_turn(optimizers, steps=1):
    for _ in range(steps):
        for optimizer in optimizers:
            optimizer.step()


def set_later(params):
    optimizer = FusedSGD(params)
    optimizer.param_groups[0].update(HALF_WAY)
    return optimizer


def from_torchs_state(params):
    theirs = torch.optim.SGD(params, lr=0, momentum=1e-9)
    theirs.step()
    theirs.param_groups[0]["lr"] = HALF_WAY["lr"]
    ours = FusedSGD(params, stochastic_rounding=True)
    ours.load_state_dict(theirs.state_dict())
    return ours


BUILDERS = {
    "default": lambda params: FusedSGD(params, **HALF_WAY),
    "one seed": lambda params: FusedSGD(params, seed=7, **HALF_WAY),
    "in a group": lambda params: FusedSGD([{"params": params, "seed": 7, **HALF_WAY}]),
    "set later": set_later,
    "fuse": lambda params: fuse(torch.optim.SGD(params, HALF_WAY["lr"]), stochastic_rounding=True),
    "torch's state": from_torchs_state,
}


@pytest.mark.parametrize("tensors_each", [1, 2])
@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_equal_tensors_in_several_optimizers_round_independently(build, tensors_each):
    def run():
        parts, before = [ones(tensors_each) for _ in range(3)], torch.get_rng_state()
        in_turn(list(map(build, parts)))
        assert torch.equal(torch.get_rng_state(), before)
        return [param for part in parts for param in part]

    assert_independent(params := run())
    assert_close(run(), params, rtol=0, atol=0)


def test_optimizers_that_are_built_as_they_are_needed():
    params, kept = ones(3), []
    for param in params:
        kept.append(FusedSGD([param], **HALF_WAY))
        kept[-1].step()
    assert_independent(params)


def test_tensors_that_differ_need_not_train_together():
    params = [*ones(1, 1.0), *ones(1, 0.75)]
    for param in params:
        in_turn([FusedSGD([param], **HALF_WAY)], steps=3)
    assert_independent(params)


@pytest.mark.parametrize(("dtype", "key"), [(torch.int8, "exp_avg_codes"), (BF16, "exp_avg")])
def test_narrow_moments_round_independently(dtype, key):
    params = [parameter(SIZE, value=1.0, grad=1.03) for _ in range(3)]
    optimizers = [FusedAdam([param], state_dtype=dtype) for param in params]
    in_turn(optimizers)
    moments = [o.state[param][key] for o, param in zip(optimizers, params, strict=True)]
    assert not any(torch.equal(*pair) for pair in itertools.combinations(moments, 2))


def test_in_backward():
    params = ones(3)
    optimizers = [FusedSGD([param], **HALF_WAY) for param in params]
    for optimizer in optimizers:
        optimizer.zero_grad()
        step_in_backward(optimizer)
    (0 * torch.stack(params)).sum().backward()  # the first pass waits for step()
    in_turn(optimizers)
    torch.stack(params).sum().backward()
    assert_independent(params)


@pytest.mark.parametrize("tensors_each", [1, 2])
@pytest.mark.parametrize("stop", range(5))
def test_a_run_resumes_from_between_any_two_optimizers(stop, tensors_each):
    def run(is_broken):
        parts = [ones(tensors_each) for _ in range(2)]
        optimizers = [FusedSGD(part, seed=3, **HALF_WAY) for part in parts]
        for turn in range(6):
            if is_broken and turn == stop:
                saved = copy.deepcopy([optimizer.state_dict() for optimizer in optimizers])
                optimizers = [FusedSGD(part) for part in parts]
                for number in range(2):
                    optimizers[number].load_state_dict(saved[number])
            optimizers[turn % 2].step()
        return parts

    whole = run(is_broken=False)
    assert_independent([part[0] for part in whole])
    assert_close(run(is_broken=True), whole, rtol=0, atol=0)


def test_a_run_repeats_beside_other_optimizers():
    (first, second, idle), other = (ones(2) for _ in range(3)), parameter(5, dtype=BF16)
    in_turn([finished := FusedSGD(first, **HALF_WAY)], steps=2)
    beside = [FusedSGD(params, **HALF_WAY) for params in (idle, [other], second)]
    in_turn(beside[1:], steps=2)
    assert_close(second, first, rtol=0, atol=0)
    assert beside[2].param_groups[0]["seed"] == finished.param_groups[0]["seed"]


def test_a_seed_that_is_written_into_a_group_is_used_as_it_is():
    params = ones(2)
    optimizers = [FusedSGD([param], **HALF_WAY) for param in params]
    for optimizer in optimizers:
        optimizer.param_groups[0]["seed"] = 5
    in_turn(optimizers)
    assert torch.equal(*params)


def test_state_that_was_saved_with_no_seed_ran_on_zero():
    params = ones(2)
    saved = FusedSGD(params[:1], **HALF_WAY).state_dict()
    del saved["param_groups"][0]["seed"]
    loaded, reference = (FusedSGD([param], **HALF_WAY) for param in params)
    loaded.load_state_dict(saved)
    reference.param_groups[0]["seed"] = 0
    in_turn([loaded, reference])
    assert torch.equal(*params)


def test_a_pickle_that_has_stepped_with_no_seed_ran_on_zero():
    reference = FusedSGD(ones(1), **HALF_WAY)
    reference.param_groups[0]["seed"] = 0
    reference.step()
    old = copy.deepcopy(reference)
    del old.param_groups[0]["seed"]
    assert copy.deepcopy(old).param_groups[0]["seed"] == 0


def test_a_step_that_raises_draws_nothing():
    optimizer = FusedSGD([parameter(4, dtype=torch.float16)], **HALF_WAY)
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match="is for bfloat16"):
        optimizer.step()
    assert optimizer.state_dict() == before
