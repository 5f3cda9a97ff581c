"""The gated delta rule and its gradients, against transformers' recurrence in float64."""

import ast
import inspect
from functools import cache

import pytest
import torch
from transformers.models.qwen3_5 import modeling_qwen3_5 as modeling

from numbakern.delta import gated_delta_rule

# The tiny models' widths, and two that fill no vector.
WIDTHS = [(16, 4), (12, 70), pytest.param(128, 128, marks=pytest.mark.long)]


@cache
def recurrence():
    """Their own loop over tokens, which insists on float32, with float64 written for that."""
    source, name = inspect.getsource(modeling), "torch_recurrent_gated_delta_rule"
    [found] = (node for node in ast.parse(source).body if getattr(node, "name", None) == name)
    found.decorator_list, names = [], dict(vars(modeling))
    exec(ast.unparse(found).replace("float32", "float64"), names)
    return names[name]


def operands(tokens, key_width, value_width, batch=2, key_heads=2, heads=4):
    """From heads that forget nothing to those that forget all."""
    torch.manual_seed(tokens)
    q, k = torch.randn(2, batch, tokens, key_heads, key_width)
    each = batch, tokens, heads
    log_decays = -torch.rand(each) * torch.logspace(-3, 1, heads)
    memory = torch.randn(batch, heads, key_width, value_width)
    return [q, 3 * k, torch.randn(*each, value_width), log_decays, torch.rand(each), memory]


def with_gradients(rule, given, dtype=None):
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in given]
    results = rule(*inputs)
    torch.manual_seed(0)
    grads = [torch.randn(result.shape).to(result.dtype) for result in results]
    return *results, *torch.autograd.grad(results, inputs, grads)


def expected_of(given):
    """Older releases take a key for each head."""

    def rule(q, k, v, *rest):
        q, k = (t.repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k))
        return recurrence()(q, k, v, *rest, True, True)

    return with_gradients(rule, given, torch.float64)


def assert_near(found, expected, bound=3e-6):
    """Head by head, so that one whose gradients are small is held to the same digits."""
    for ours, theirs in zip(found, expected, strict=True):
        head = 1 if ours.shape == expected[1].shape else 2
        errors, sizes = (t.movedim(head, 0).flatten(1).norm(dim=1) for t in (ours - theirs, theirs))
        assert (errors <= bound * sizes + 1e-30).all()


@pytest.mark.parametrize(("key_width", "value_width"), WIDTHS)
@pytest.mark.parametrize("tokens", [1, 2, 9, 11, 70])
def test_results_and_gradients_are_those_of_the_recurrence(tokens, key_width, value_width):
    given = operands(tokens, key_width, value_width)
    before = [tensor.clone() for tensor in given]
    assert_near(with_gradients(gated_delta_rule, given), expected_of(given))
    assert all(map(torch.equal, given, before))


def test_no_memory_is_zeros_and_padding_has_finite_gradients():
    given = operands(9, 16, 4)
    for tensor in (*given[:3], given[5]):
        tensor[0, :4] = 0
    given[5].zero_()
    assert_near(with_gradients(gated_delta_rule, given[:5]), expected_of(given)[:-1])


def test_any_strides_and_16_bit_floats_are_taken():
    given = [t.bfloat16().mT.contiguous().mT for t in operands(9, 16, 4)]
    found = with_gradients(gated_delta_rule, given)
    assert [tensor.dtype for tensor in found] == [torch.float32] * 2 + [torch.bfloat16] * 6
    assert_near(found, expected_of(given), torch.finfo(torch.bfloat16).eps)


def test_the_bits_do_not_depend_on_the_threads():
    given, usual, found = operands(70, 16, 4), torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(with_gradients(gated_delta_rule, given))
    finally:
        torch.set_num_threads(usual)
    assert all(map(torch.equal, *found))


def test_it_saves_only_its_inputs():
    given, saved = [tensor.requires_grad_() for tensor in operands(70, 16, 4)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        gated_delta_rule(*given)
    assert saved == [tensor.data_ptr() for tensor in given]


@pytest.mark.parametrize(
    ("number", "change", "error", "message"),
    [
        (0, torch.Tensor.double, TypeError, "q has dtype torch.float64"),
        (0, lambda t: t[0], ValueError, r"q is \[9, 2, 16\]"),
        (0, lambda t: t[:, :0], ValueError, "not empty"),
        (0, lambda t: t.repeat(1, 1, 1, 65), ValueError, "heads are 1040 by 4"),
        (1, lambda t: t[..., :8], ValueError, r"k has shape \[2, 9, 2, 8\]"),
        (2, lambda t: t[:, :, :3], ValueError, "as many of v's heads"),
        (2, lambda t: t[:, :8], ValueError, "v has shape"),
        (3, lambda t: t[:1], ValueError, "log_decays has shape"),
        (4, lambda t: t.to("meta"), ValueError, "rates is on the meta device"),
        (5, lambda t: t.mT, ValueError, "memory has shape"),
    ],
)
def test_bad_input_is_refused(number, change, error, message):
    given = operands(9, 16, 4)
    given[number] = change(given[number])
    with pytest.raises(error, match=message):
        gated_delta_rule(*given)
