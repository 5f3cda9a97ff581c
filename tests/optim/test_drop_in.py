"""Changing the class name is all it takes."""

import inspect

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

from numbakern.optim import (
    FusedAdagrad,
    FusedAdam,
    FusedAdamW,
    FusedRMSprop,
    FusedSGD,
    FusedSparseAdam,
)
from tests.support import parameter, torch_writes, train, twins

KINDS = [FusedAdam, FusedAdamW, FusedSGD, FusedAdagrad, FusedRMSprop]


def pair(kind, params, **arguments):
    """Our optimizer on `params`, and torch's on copies."""
    copies = twins(params)
    return kind(params, **arguments), kind._torch_class(copies, foreach=False, **arguments), copies


@pytest.mark.parametrize("kind", [*KINDS, FusedSparseAdam])
def test_same_arguments_defaults_and_groups(kind):
    def described(cls):
        listed = inspect.signature(cls).parameters.values()
        return [(p.name, p.kind, p.default) for p in listed if p.kind is not p.VAR_KEYWORD]

    params = [parameter(3)]
    assert described(kind) == described(kind._torch_class)
    assert isinstance(kind(params), kind._torch_class)
    ours = kind(
        params, **{name: True for name, *_ in described(kind) if name in ("fused", "foreach")}
    )
    assert (
        ours.state_dict()["param_groups"] == kind._torch_class(params).state_dict()["param_groups"]
    )


@pytest.mark.parametrize(
    ("kind", "grad", "expected"),
    [(FusedAdam, 0.0, 0.9), (FusedAdamW, 0.0, 0.95), (FusedAdamW, 1.0, 0.85)],
)
def test_weight_decay_follows_torch(kind, grad, expected):
    param = parameter(1, value=1.0, grad=grad)
    kind([param], lr=0.1, weight_decay=0.5).step()
    assert param.item() == pytest.approx(expected)


def test_infinite_parameters_stay_so_without_decay():
    param = parameter(3, value=-torch.inf, grad=0.0)
    FusedAdam([param]).step()
    assert param.tolist() == [-torch.inf] * 3


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1), 0])
def test_schedulers_and_tensor_hyperparameters(lr):
    params = [parameter(70)]
    ours, theirs, copies = pair(FusedAdamW, params, betas=(torch.tensor(0.8), torch.tensor(0.9)))
    for optimizer in (ours, theirs):
        optimizer.param_groups[0]["lr"] = lr.clone() if torch.is_tensor(lr) else lr
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for step in range(4):
            train(optimizer, 1, step)
            scheduler.step()
    assert_close(params, copies)


def test_closure_and_hooks_run_once_even_with_a_fallback():
    params, calls = [parameter(3), parameter(3, dtype=torch.complex64)], []
    torch.optim.Adam(twins(params))  # which wraps torch's own step in hooks
    optimizer = FusedAdam(params)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    with torch.no_grad():
        assert optimizer.step(lambda: calls.append(torch.is_grad_enabled()) or 7) == 7
    assert calls == ["before", True, "after"]


def test_global_hooks_and_the_profiler_see_a_step():
    optimizer, calls = FusedAdam([parameter(3)]), []
    with register_optimizer_step_post_hook(lambda stepped, *_: calls.append(stepped)):
        optimizer.step()
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert calls == [optimizer]
    assert "Optimizer.step#FusedAdam.step" in [event.name for event in profile.events()]


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler(unscale):
    params = [parameter(70)]
    ours, theirs, copies = pair(FusedAdam, params)
    train(theirs, 1)
    scaler, grad = torch.amp.GradScaler("cpu"), copies[0].grad
    for factor in (torch.inf, 1.0):
        ours.zero_grad()
        scaler.scale((params[0] * grad).sum() * factor).backward()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
    assert_close((params, ours.state[params[0]]), (copies, theirs.state[copies[0]]))


def test_autograd_notices_the_write():
    param = parameter(3)
    loss = (param * param).sum()
    FusedAdam([param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_autograd_notices_the_write_after_a_step_through_torch():
    param = parameter(3)
    optimizer, dense = FusedSGD([param]), param.grad
    param.grad = dense.as_subclass(Subclass)
    optimizer.step()
    param.grad, version = dense, param._version
    optimizer.step()
    assert param._version > version


def test_float16_does_not_underflow():
    param = parameter(1, dtype=torch.float16, value=0.0)
    optimizer = FusedAdam([param], lr=1e-3)
    for grad in (1e-3, 0, 0):
        param.grad.fill_(grad)
        optimizer.step()
    assert param.item() == pytest.approx(-0.0022, abs=5e-5)


def test_a_gradient_that_autograd_knows_to_be_zero():
    params = [parameter(5)]
    ours, theirs, copies = pair(FusedAdamW, params)
    for optimizer, (param,) in ((ours, params), (theirs, copies)):
        for loss in (torch.square, torch.sgn, torch.sgn, torch.square):
            optimizer.zero_grad()
            loss(param.requires_grad_()).sum().backward()
            optimizer.step()
    assert_close(params, copies)


def test_decaying_moments_end_at_zero_not_at_a_denormal():
    params = [parameter(5, grad=1e-3)]
    ours, theirs, copies = pair(FusedAdam, params)
    for optimizer, (param,) in ((ours, params), (theirs, copies)):
        for _ in range(1501):
            optimizer.step()
            param.grad.zero_()
    assert_close(params, copies)
    assert not ours.state[params[0]]["exp_avg"].any()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_kernel_cannot_take_goes_through_torch(kind):
    def make():
        torch.manual_seed(0)
        odd = torch.randn(5).as_subclass(Subclass), torch.empty(5, device="meta")
        params = [parameter(7), parameter(5, dtype=torch.complex64), *odd]
        for param in odd:
            param.grad = torch.ones_like(param)
        return params

    ours, theirs = make(), make()
    optimizers = kind(ours, lr=0.1), kind._torch_class(theirs, lr=0.1)
    for optimizer in optimizers * 3:
        optimizer.step()
    assert_close(ours[:3], theirs[:3])
    written = torch_writes(optimizers[0].step)
    assert (5,) in written
    assert (7,) not in written


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(("kind", "arguments"), [(FusedSGD, {"momentum": 0.9}), (FusedAdagrad, {})])
def test_sparse_gradients(kind, arguments):
    params = [parameter(6, 3), parameter(4)]
    params[0].grad = params[0].grad.relu().to_sparse(1)
    ours, theirs, copies = pair(kind, params, lr=0.1, **arguments)
    for optimizer in (ours, theirs) * 2:
        optimizer.step()
    assert_close(params, copies)


def test_differentiable():
    grads = []
    for kind in (FusedAdam, torch.optim.Adam):
        start = torch.tensor([1.0, 2.0], dtype=torch.float64, requires_grad=True)
        param = start.clone()
        param.grad = start * 3
        kind([param], lr=0.1, eps=1.0, differentiable=True).step()
        grads.append(torch.autograd.grad(param.sum(), start))
    assert_close(*grads)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch's own may fail on a new group")
def test_adagrad_starts_every_group_at_its_own_initial_value():
    results = []
    for kind in (FusedAdagrad, torch.optim.Adagrad):
        params = [parameter(3, value=1.0, grad=1.0) for _ in range(2)]
        optimizer = kind(
            [{"params": params[:1], "initial_accumulator_value": 9}], initial_accumulator_value=3
        )
        optimizer.add_param_group({"params": params[1:], "initial_accumulator_value": 9})
        optimizer.step()
        results.append(params)
    assert_close(*results)


def test_a_compiled_training_step_does_not_recompile_for_a_new_lr():
    model, x, counter = torch.nn.Linear(4, 4), torch.randn(2, 4), CompileCounter()
    ours, theirs, copies = pair(FusedAdamW, list(model.parameters()))

    @torch.compile(backend=counter)
    def step():
        ours.zero_grad()
        model(x).square().sum().backward()
        ours.step()

    counts = []
    for lr in (0.1, 0.2, 0.3, 0.4):
        ours.param_groups[0]["lr"] = theirs.param_groups[0]["lr"] = lr
        step()
        counts.append(counter.frame_count)
        for copy, param in zip(copies, model.parameters(), strict=True):
            copy.grad = param.grad.clone()
        theirs.step()
    assert counts == [1] * 4
    assert_close(list(model.parameters()), copies)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((), {"adam_w_mode": True}, "use FusedAdamW for True"),
        ((), {"adamw_mode": False}, "FusedAdam for False"),
        ((), {"set_grad_none": True}, "set_to_none"),
        ((1e-3, True, (0.9, 0.999), 1e-8, True, 0.0, False), {}, "third argument is betas"),
        ((), {"master_weight": True}, "unexpected argument 'master_weight'"),
    ],
)
def test_other_libraries_arguments_name_ours(args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        FusedAdam([parameter(1)], *args, **kwargs)
