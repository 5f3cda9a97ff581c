import contextlib
import copy
import pickle

import pytest
import torch

from numbakern import Int8Linear, QuantizedWeight
from numbakern.moe import MoEFeedForward, reference
from numbakern.optim import FusedAdamW
from tests.support import BOUNDS, expected_output, random_layer, run_python, worst_error


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("shape", [(128,), (1, 128), (2, 3, 128)])
def test_output_has_the_inputs_shape_and_dtype(dtype, shape):
    layer, x = random_layer(), torch.randn(shape).to(dtype)
    with torch.no_grad():
        y = layer(x)
    assert (y.shape, y.dtype) == (shape, dtype)
    assert worst_error(y, expected_output(layer, x)) <= BOUNDS[dtype]
    assert torch.equal(layer(x), y)  # with gradients, through the operators


def test_no_tokens():
    layer, x = random_layer(), torch.empty(0, 128, requires_grad=True)
    layer(x).sum().backward()
    with torch.no_grad():
        assert layer(x).shape == x.grad.shape == (0, 128)
    assert layer.cond_ffn(x, torch.empty(0, 2, dtype=torch.int64)).shape == (0, 2, 128)


def test_cond_ffn_gives_each_experts_unweighted_output():
    layer, x, indices = random_layer(), torch.randn(3, 128), torch.tensor([[0, 1], [7, -1], [2, 2]])
    each = [
        reference.experts(x, indices[:, [a]], torch.ones(3, 1), layer.cond_ffn.tensors())
        for a in (0, 1)
    ]
    assert worst_error(layer.cond_ffn(x, indices), torch.stack(each, 1)) < 1e-5
    indices[2, 1] = 9
    with pytest.raises(IndexError, match=r"expert_indices\[2, 1\] is 9"):
        layer.cond_ffn(x, indices)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_same_bits_at_any_thread_count(set_threads, dtype):
    layer, results = random_layer(300, 700, 16, 4), []
    x = torch.randn(70, 300).to(dtype).requires_grad_()
    for threads in (1, 2, 7):
        set_threads(threads)
        y = layer.cond_ffn.weighted_sum(x, *layer.route(x.detach()))
        results.append((y, layer(x[:1]), *torch.autograd.grad(y, x, y.detach())))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_from_float_with_zero_and_tiny_rows():
    w1, w2, w3 = torch.randn(4, 32, 16), torch.randn(4, 16, 32), torch.randn(4, 32, 16)
    w1[:, 0], w2[:, 1], w2[:, 2] = 0, 0, 1e-30
    gate, x = torch.randn(4, 16), torch.randn(9, 16)
    layer = MoEFeedForward.from_float(gate, w1, w2, w3, 2)
    floats = layer.cond_ffn.tensors()._make(
        (w1, w2, w3, *(torch.ones(w.shape[:2]) for w in (w1, w2, w3)), None, None, None)
    )
    assert worst_error(layer(x), reference.experts(x, *reference.route(x, gate, 2), floats)) < 0.03
    assert layer(x)[:, 1:3].abs().max() < 1e-20
    assert not layer(torch.zeros(1, 16).bfloat16()).any()
    with pytest.raises(ValueError, match="w2 must be a tensor of shape"):
        MoEFeedForward.from_float(gate, w1, w1, w3, 2)


@pytest.mark.parametrize("assign", [False, True])
def test_either_kind_of_gate_loads_into_either(assign):
    with_float, x = random_layer(), torch.randn(4, 128)
    with_int8 = copy.deepcopy(with_float)
    with_int8.gate = Int8Linear.from_float(with_float.gate)
    assert worst_error(with_int8(x), expected_output(with_int8, x)) < 1e-5
    layer = MoEFeedForward(128, 160, 8, 2)
    for source in (with_int8, with_float):
        layer.load_state_dict(source.state_dict(), assign=assign)
        assert torch.equal(layer(x), source(x))
    names = [f"cond_ffn.{kind}{n}" for kind in ("w", "scales") for n in "123"]
    assert list(layer.state_dict()) == ["gate.weight", *names]


def test_casts_and_copies_keep_tiny_scales():
    layer, x = random_layer().half().float(), torch.randn(4, 128)
    layer.cond_ffn.scales2 *= 1e-9
    expected = layer(x)
    for other in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.half()):
        assert worst_error(other(x), expected.double()) < 1e-6


def negate_by_hook(module):
    return module.register_forward_hook(lambda _, __, out: -out)


def negate_by_global_hook(module):
    return torch.nn.modules.module.register_module_forward_hook(
        lambda called, _, out: -out if called is module else None
    )


def negate_by_patch(module):
    forward = module.forward
    module.forward = lambda *inputs: -forward(*inputs)
    return contextlib.nullcontext()


@pytest.mark.parametrize("negate", [negate_by_hook, negate_by_global_hook, negate_by_patch])
@pytest.mark.parametrize("child", ["gate", "cond_ffn"])
@torch.no_grad()
def test_changes_to_a_child_take_effect(child, negate):
    layer, x = random_layer(), torch.randn(5, 128)
    twin = copy.deepcopy(layer)
    (twin.gate.weight if child == "gate" else twin.cond_ffn.scales2).neg_()
    layer(x)
    with negate(getattr(layer, child)):
        torch.testing.assert_close(layer(x), twin(x))


def test_a_gate_with_too_many_rows_and_scales_that_want_a_gradient_are_refused():
    layer, x = random_layer().requires_grad_(False), torch.randn(5, 128)
    layer.cond_ffn.scales1.requires_grad_()
    with pytest.raises(RuntimeError, match="scales1 is frozen"):
        layer(x)
    layer.gate = torch.nn.Linear(128, 64, bias=False)
    with torch.no_grad(), pytest.raises(IndexError, match="among 64 experts"):
        layer(x)


def test_a_gate_with_hooks_is_called():
    layer, x, seen = random_layer(), torch.randn(4, 128), []
    layer.gate.register_forward_hook(lambda _, __, logits: seen.append(logits.shape))
    assert worst_error(layer(x), expected_output(layer, x)) < 1e-5
    assert seen == [(4, 8)]


@pytest.mark.parametrize("renormalize", [True, False])
def test_gradients_reach_the_input_and_the_gate(renormalize):
    layer, x = random_layer(renormalize=renormalize), torch.randn(9, 128, requires_grad=True)
    grad, wanted = torch.randn(9, 128), (x, layer.gate.weight)
    ours = torch.autograd.grad(layer(x), wanted, grad)
    exact = torch.autograd.grad(expected_output(layer, x), wanted, grad.double())
    assert (
        max(
            worst_error(a.flatten(), b.flatten().double()) for a, b in zip(ours, exact, strict=True)
        )
        < 1e-5
    )


def test_a_router_trains_through_int8_experts():
    teacher, x = random_layer(), torch.randn(64, 128)
    student, target = copy.deepcopy(teacher), teacher(x).detach()
    student.gate.weight.data += 0.03 * torch.randn(8, 128)
    optimizer, losses = FusedAdamW(student.parameters(), lr=2e-3), []
    for _ in range(30):
        losses.append((student(x) - target).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize(
    "sizes", [(0, 4, 4, 1), (4, 4, 4, 5), (4, 4, 5000, 1), (4, 1 << 24, 4, 2), (4.0, 4, 4, 1)]
)
def test_bad_sizes_are_refused_before_allocating(sizes):
    with pytest.raises(ValueError, match=r"must be an integer|past the limits"):
        MoEFeedForward(*sizes)


def test_the_largest_real_shape_is_accepted():
    with torch.device("meta"):
        assert MoEFeedForward(7168, 2048, 256, 8)(torch.empty(3, 7168)).shape == (3, 7168)


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_whole_layers_gradients_have_the_same_bits_at_any_thread_count(
    set_threads, renormalize
):
    layer, results = random_layer(1100, 64, 600, 4, renormalize=renormalize), []
    x = torch.randn(300, 1100, requires_grad=True)
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(torch.autograd.grad(layer(x).square().sum(), (x, layer.gate.weight)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("renormalize", [True, False])
def test_the_routes_have_second_derivatives(renormalize):
    layer, x = random_layer(renormalize=renormalize), torch.randn(9, 128, requires_grad=True)
    wanted, results = (x, layer.gate.weight), []
    for _, weights in (layer.route(x), reference.route(*wanted, 2, renormalize)):
        first = torch.autograd.grad(weights.square().sum(), wanted, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in first), wanted))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("renormalize", [True, False])
@pytest.mark.slow
def test_many_experts_and_tokens_stay_within_the_scratch_limit(renormalize):
    code = f"""
        import torch
        from numbakern.runtime.machine import process_bytes
        from tests.support import random_layer
        layer = random_layer(8, 8, 4096, 2, renormalize={renormalize})
        layer(torch.randn(9, 8, requires_grad=True)).sum().backward()
        before = process_bytes("VmRSS")
        layer(torch.randn(20_000, 8, requires_grad=True)).sum().backward()
        print(process_bytes("VmHWM") - before)
    """
    assert int(run_python(code)) < 256e6


@pytest.mark.parametrize(
    "empty", [lambda: MoEFeedForward(64, 128, 4, 2), lambda: Int8Linear(64, 4)]
)
def test_a_layer_that_was_never_filled_says_so_once(empty, recwarn):
    layer, x = empty(), torch.randn(3, 64)
    with pytest.warns(UserWarning, match="only zeros.*frozen.*load_state_dict.*from_float"):
        layer(x)
    layer(x)
    filled = empty()
    filled.load_state_dict({key: value + 1 for key, value in layer.state_dict().items()})
    filled(x)
    assert not recwarn.list


def test_every_int8_weight_is_a_frozen_parameter_over_its_codes_and_scales():
    layer = random_layer()
    layer.gate = Int8Linear.from_float(layer.gate)
    held, state = layer.requires_grad_().cond_ffn, layer.state_dict()
    assert not [*layer.buffers()]
    assert [(type(p), p.requires_grad) for p in layer.parameters()] == [
        (QuantizedWeight, False)
    ] * 4
    assert torch.equal(held.weight2.dequantize(), held.w2 * held.scales2[..., None])
    assert torch.equal(state["gate.weight"], layer.gate.codes)
    assert sum(p.numel() * p.element_size() for p in layer.parameters()) == sum(
        tensor.nbytes for tensor in state.values()
    )


def test_a_layer_that_was_compiled_moves_to_meta_and_back():
    layer, x = random_layer(), torch.randn(3, 128)
    state, expected = copy.deepcopy(layer.state_dict()), layer(x)
    torch.compile(layer, backend="eager")(x)
    layer.to("meta").to_empty(device="cpu").load_state_dict(state)
    assert torch.equal(layer(x), expected)
