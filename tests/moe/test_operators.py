"""The layers inside the rest of torch."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from numbakern import Int8Linear
from numbakern.moe.experts import ALL_INT8
from tests.support import random_codes, random_experts, random_layer


@pytest.fixture
def model():
    return torch.nn.Sequential(Int8Linear.from_float(torch.nn.Linear(24, 32)), random_layer(32, 40))


@pytest.mark.parametrize("gated", [True, False])
def test_opcheck(gated):
    ops, x = torch.ops.numbakern, torch.randn(5, 32, requires_grad=True)
    routes = torch.randint(4, (5, 2)), torch.rand(5, 2, requires_grad=True)
    experts, (codes, scales) = random_experts(4, 24, 32, gated, biased=gated), random_codes(8, 32)
    plain, formats = (x.detach(), routes[0], routes[1].detach()), (ALL_INT8, None)
    for operator, arguments in (
        (ops.fused_experts, (x, *routes, *experts, "gelu", None, False, torch.float32, *formats)),
        (ops.fused_experts_backward, (plain[0], *plain, *experts, "silu", 3.0, *formats)),
        (ops.route, (plain[0], *((codes, scales) if gated else (codes.float(), None)), 2, True)),
        (
            ops.quantized_linear,
            (
                x,
                codes,
                scales,
                torch.randn(8, requires_grad=True) if gated else None,
                False,
                "int8",
            ),
        ),
        (
            ops.quantized_linear_backward,
            (torch.randn(5, 8, requires_grad=True), codes, scales, "int8"),
        ),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("tuning", [False, True])
def test_compiles_to_one_graph_for_any_token_count(model, tuning):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    with torch.no_grad(), torch._inductor.config.patch(coordinate_descent_tuning=tuning):
        for tokens in (5, 9, 200):
            x = torch.randn(tokens, 24).bfloat16()
            assert torch.equal(compiled(x), model(x))
    assert counter.frame_count == 1


def test_compiled_gradients(model):
    x = torch.randn(6, 24, requires_grad=True)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    grads = [
        torch.autograd.grad(m(x).square().sum(), (x, model[0].bias, model[1].gate.weight))
        for m in (compiled, model)
    ]
    torch.testing.assert_close(*grads)


def test_export_save_and_load(model, tmp_path):
    program = torch.export.export(
        model, (torch.randn(5, 24),), dynamic_shapes=({0: torch.export.Dim("tokens")},)
    )
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.randn(11, 24)
    assert torch.equal(torch.export.load(tmp_path / "model.pt2").module()(x), model(x))


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: make_fx(model, pre_dispatch=True)(x),
        lambda model, x: make_fx(torch.func.functionalize(model))(x),
        *([torch.jit.trace] if hasattr(torch.jit, "trace") else []),
    ],
)
def test_tracers_record_the_operators(model, trace):
    x, other = torch.randn(2, 5, 24)
    with torch.no_grad():
        expected = model(other)
        assert torch.equal(trace(model.requires_grad_(False), x)(other), expected)


def test_a_function_mode_sees_the_operators(model):
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    seen, x = [], torch.randn(5, 24)
    with torch.no_grad(), Recorder():
        model(x)
    assert torch.ops.numbakern.fused_experts.default in seen


def test_gradients_that_autograd_knows_to_be_zero(model):
    x = torch.randn(5, 24, requires_grad=True)
    for layers in (model[0], model):
        assert not torch.autograd.grad(layers(x).sgn().sum(), x)[0].any()


def test_a_pruned_bias(model):
    x, bias = torch.zeros(24), model[0].bias.detach().clone()
    prune.custom_from_mask(model[0], "bias", mask := torch.arange(32) % 2)
    assert torch.equal(model[0](x), bias * mask)


def test_autocast_and_inference_mode(model):
    x = torch.randn(5, 24, requires_grad=True)
    with torch.autocast("cpu"):
        y = model(x)
        y.sum().backward()
    assert x.grad.dtype is torch.float32
    with torch.inference_mode():
        assert torch.equal(model(x.bfloat16()), y)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(model, reentrant):
    x = torch.randn(5, 24, requires_grad=True)
    checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    assert torch.equal(x.grad, torch.autograd.grad(model(x).sum(), x)[0])


def test_the_profiler_sees_the_operators(model):
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(torch.randn(5, 24))
    assert {f"numbakern::{n}" for n in ("quantized_linear", "route", "fused_experts")} <= {
        e.name for e in profile.events()
    }


def test_nothing_is_saved_when_no_gradient_is_needed(model):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        y = model.requires_grad_(False)(torch.randn(5, 24))
    assert (saved, y.grad_fn) == ([], None)


def test_other_derivatives_are_refused(model):
    x = torch.randn(5, 24, requires_grad=True)
    (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        first.sum().backward()
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(model, (x,), (x,))
