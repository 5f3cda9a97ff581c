"""The rule language, and the two optimizers that are written in nothing else."""

import ast
import copy
import inspect
import math
import pickle
import sys
import traceback
import types
from math import sqrt

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numba import njit
from torch.testing import assert_close

from numbakern import lang
from numbakern.codegen import native
from numbakern.optim import FusedLion, FusedRMSprop
from numbakern.optim.reference import Reference
from tests.support import parameter, torch_writes, train, twins


class Subclass(torch.Tensor):
    """The kernel leaves these to torch's operators."""


def optimizer_of(rule, params, defaults=None, **options):
    kind = type("Mine", (lang.Optimizer,), {"rule": staticmethod(rule)})
    return kind(params, defaults or {}, **options)


def stepped(rule, defaults=None):
    """A weight of 0 after one step, with a gradient of 1."""
    optimizer_of(rule, [param := parameter(5, value=0.0, grad=1.0)], defaults).step()
    return param[0].item()


@njit
def halved(x):
    return math.fabs(x) / 2


def branching(x, y):
    from math import tanh

    if x > 0 and y > 0:
        return tanh(x * y)
    return -x if x < y else max(x, y, 0.25)


# Each is run on plain floats too, which is its reference.
EXPRESSIONS = {
    "operators": lambda x, y: -x + (+y) * 2 - 3 / (1 + y * y) + x // 0.75 + y % 0.75 + round(x),
    "builtins": lambda x, y: abs(x) + min(x, 0.5) - max([y, x]) + float(x) + sum([x, y]),
    "powers": lambda x, y: x**3 + abs(x) ** 0.5 + (3 + y) ** -2 + 2**x + abs(y) ** 1.3,
    "math": lambda x, y: sqrt(abs(x)) + math.exp(y) + math.log(3 + x, 2) + math.floor(x) + math.pi,
    "numpy": lambda x, y: np.sign(x) * np.tanh(y) + np.clip(x, -1, y + 3) + np.float32(2) * y,
    "where": lambda x, y: np.where(x > y, 1, -2.5) + lang.where((x > 0) & (y < 1), 0.5, y),
    "truth": lambda x, y: (x > 0) * y + (not y > 0) + ((x < 0) | (y == x)) + (-1 < x < 1),
    "words": lambda x, y: lang.lerp(x, y, 0.3) + lang.clip(x, max=0.1) + lang.maximum(x, y),
    "helpers": lambda x, y: halved(x) + branching(x, y) + np.copysign(x, y) + math.erf(x),
}


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_python_means_the_same_in_the_kernel_in_torch_and_on_hyperparameters(name, dtype):
    expression = EXPRESSIONS[name]

    def rule(p, g, state, h):
        state.of_numbers = expression(h.x, h.y)
        return expression(p, g)

    x, y = (torch.rand(2, 77, dtype=dtype) * 4 - 2).unbind()
    params = [x.clone(), x.clone().as_subclass(Subclass)]
    params[0].grad = params[1].grad = y
    optimizer = optimizer_of(rule, params, {"x": -0.7, "y": 1.2})
    optimizer.step()
    expected = torch.tensor([*map(float, map(expression, x.tolist(), y.tolist()))], dtype=dtype)
    for param in params:
        assert_close(param.as_subclass(torch.Tensor), expected)
        of_numbers = optimizer.state[param]["of_numbers"].tolist()
        assert of_numbers == pytest.approx([expression(-0.7, 1.2)] * 77)


class RAdam(lang.Optimizer):
    def __init__(self, params, lr=0.1, betas=(0.9, 0.9), **options):
        super().__init__(params, {"lr": lr, "betas": betas}, **options)

    @staticmethod
    def rule(p, g, state, h):
        (beta1, beta2), t = h.betas, state.step
        state.exp_avg = beta1 * state.exp_avg + (1 - beta1) * g
        state.exp_avg_sq = beta2 * state.exp_avg_sq + (1 - beta2) * g**2
        m, most = state.exp_avg / (1 - beta1**t), 2 / (1 - beta2) - 1
        rho = most - 2 * t * beta2**t / (1 - beta2**t)
        if rho <= 5:
            return p - h.lr * m
        r = math.sqrt((rho - 4) * (rho - 2) * most / ((most - 4) * (most - 2) * rho))
        return p - h.lr * m * r * math.sqrt(1 - beta2**t) / (math.sqrt(state.exp_avg_sq) + 1e-8)


def test_a_rule_that_branches_on_its_step_clips_averages_and_falls_back():
    params = [parameter(70), parameter(4, 5), parameter(3, dtype=torch.complex64)]
    copies = twins(params)
    ours = RAdam(params, max_grad_norm=1.0, ema_decay=0.0)
    theirs = torch.optim.RAdam(copies, 0.1, (0.9, 0.9))
    for _ in range(12):
        for param, twin in zip(params, copies, strict=True):
            param.grad, twin.grad = (grad := torch.randn_like(param)), grad.clone()
        ours.step()
        norm = torch.nn.utils.clip_grad_norm_(copies, 1.0)
        theirs.step()
    assert_close((params, ours.grad_norm), (copies, norm))
    expected = [theirs.state[twin] | {"ema": twin} for twin in copies]
    assert_close([ours.state[param] for param in params], expected)
    assert (70,) not in torch_writes(ours.step)


def test_a_rule_keeps_master_weights_and_8_bit_state_and_pickles():
    narrow = parameter(70, 64, dtype=torch.bfloat16)
    wide = narrow.detach().float()
    optimizer = RAdam([narrow], 1e-3, master_weights=True, state_dtype=torch.int8)
    train(optimizer, 10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, __name__, types.SimpleNamespace(RAdam=RAdam))
        narrow, optimizer = pickle.loads(pickle.dumps((narrow, optimizer)))
    train(optimizer, 10, first=10)
    train(RAdam([wide], 1e-3, state_dtype=torch.int8), 20)
    assert torch.equal(optimizer.master_weight(narrow), wide)
    assert optimizer.state[narrow]["exp_avg_codes"].dtype is torch.int8


def test_a_branch_on_a_hyperparameter_follows_its_changes_and_a_number_compiles_nothing():
    def rule(p, g, state, h):
        for _ in range(h.times):
            p = p + (h.lr if h.mode == "add" else -h.lr) * (2 if h.lr > 1 else 1)
        return p

    param, compiled = parameter(3, value=0.0), []
    optimizer = optimizer_of(rule, [param], {"lr": 0.5, "mode": "add", "times": 1})
    for change, expected in (
        ({}, 0.5),
        ({"lr": 2}, 4.5),
        ({"mode": "sub"}, 0.5),
        ({"times": 2}, -7.5),
    ):
        optimizer.param_groups[0].update(change)
        optimizer.step()
        assert param[0] == expected
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native.Native, "_object_code", compiled.append)
        optimizer.param_groups[0]["lr"] = torch.tensor(3.0)
        optimizer.step()
    assert (param[0], compiled) == (-19.5, [])


def test_the_cache_follows_a_notebooks_code_and_all_that_it_refers_to():
    settings = types.ModuleType("settings")
    names = {"__name__": "__main__", "settings": settings}
    exec("def helper(g): return g * GAIN + settings.more(g)", names)
    for names["GAIN"], more, sign in ((2.0, 0, "+"), (5.0, 0, "+"), (5.0, 1, "+"), (5.0, 1, "-")):
        exec(f"from math import sqrt\ndef more(g): return {more} * sqrt(g)", vars(settings))
        exec(f"def rule(p, g, state, h): return p {sign} helper(g)", names)
        assert stepped(names["rule"]) == float(f"{sign}{names['GAIN'] + more}")


def looping(p, g, state, h):
    while p > 1:
        p = p / 2
    return p


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, g, state, h: p - np.mean(g), "numpy.mean is not in the rule language"),
        (lambda p, g, state, h: p - math.gamma(g), "math.gamma is not in the rule language"),
        (lambda p, g, state, h: p - g / g.norm(), r"no \.norm: a rule sees one element"),
        (lambda p, g, state, h: p - h.rate * g, "has no 'rate'; add it to the defaults"),
        (lambda p, g, state, h: p - np.ones(3) * g, "but this is a ndarray"),
        (lambda p, g, state, h: p - int(g), "whole hyperparameter|plain float"),
        (lambda p, g, state, h: setattr(state, "step", g), "state.step cannot be a slot"),
        (lambda p, g, state, h: setattr(state, "ema", g), "state.ema cannot be a slot"),
        (lambda p, g, state, h: setattr(h, "lr", g), "cannot change h.lr"),
        (looping, "branches too often"),
    ],
)
def test_an_error_points_at_the_rules_line(rule, message):
    with pytest.raises((TypeError, AttributeError), match=message) as caught:
        stepped(rule)
    frames = traceback.extract_tb(caught.value.__traceback__)
    lines = {line for *_, line in rule.__code__.co_lines()}
    assert any(frame.filename == __file__ and frame.lineno in lines for frame in frames)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda p, g, state, h: None, "must return the new weight"),
        (lambda p, g, state, h: p - state.momentun, "reads state.momentun, but never assigns"),
    ],
)
def test_a_fault_of_the_whole_rule_names_its_place(rule, message):
    with pytest.raises(TypeError, match=f"line {rule.__code__.co_firstlineno}.* {message}"):
        stepped(rule)


@pytest.mark.filterwarnings("error")
def test_a_differentiable_group_lets_autograd_follow_a_hyperparameter():
    lr, param = torch.tensor(0.5, requires_grad=True), torch.ones(2)
    param.grad = torch.tensor([2.0, 3.0])
    defaults = {"lr": lr, "differentiable": True}
    optimizer_of(lambda p, g, state, h: p - h.lr * g * g, [param], defaults).step()
    assert torch.autograd.grad(param.sum(), lr) == (-13,)


def test_a_new_rule_inherits_nothing_that_went_with_the_old_one():
    class Mine(FusedRMSprop):
        rule = staticmethod(lambda p, g, state, h: p + 2 * g)

    param = torch.zeros(3).as_subclass(Subclass)
    param.grad = torch.ones(3)
    Mine([param]).step()
    assert param.tolist() == [2, 2, 2]


@pytest.mark.parametrize("kind", [FusedLion, FusedRMSprop])
def test_ours_use_the_public_language_alone(kind):
    tree = ast.parse(inspect.getsource(inspect.getmodule(kind)))
    (ours,) = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and node.level]
    assert ours.module == "lang"
    assert {alias.name for alias in ours.names} <= set(lang.__all__)


@given(
    arguments=st.fixed_dictionaries(
        {
            "alpha": st.sampled_from([0.5, 0.99]),
            "eps": st.sampled_from([1e-8, 0.1]),
            "weight_decay": st.sampled_from([0, 0.1]),
            "momentum": st.sampled_from([0, 0.9]),
            "centered": st.booleans(),
            "maximize": st.booleans(),
        }
    ),
    size=st.sampled_from([0, 1, 63, 9000]),
    seed=st.integers(0, 99),
)
def test_rmsprop_matches_torch_in_float64(arguments, size, seed):
    torch.manual_seed(seed)
    params = [torch.randn(size).clamp(-3, 3)]
    ours = FusedRMSprop(params, **arguments)
    reference = Reference(torch.optim.RMSprop, params, **arguments)
    for _ in range(3):
        params[0].grad = (grad := torch.randn(size)) + grad.sign()
        reference.step()
        ours.step()
    assert_close(params, reference.params, check_dtype=False, rtol=1e-5, atol=1e-5)
    states = ours.state_dict()["state"], reference.optimizer.state_dict()["state"]
    assert_close(*states, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
def test_centered_rmsprop_refuses_rounded_moments(dtype):
    with pytest.raises(ValueError, match="centered=True"):
        FusedRMSprop([parameter(3)], centered=True, state_dtype=dtype)


@pytest.mark.parametrize("maximize", [False, True])
def test_lion_follows_its_paper(maximize):
    param = parameter(999, dtype=torch.float64)
    optimizer = FusedLion([param], 0.01, (0.8, 0.95), 0.5, maximize=maximize)
    p, m = copy.deepcopy(param.detach()), 0
    for _ in range(5):
        param.grad = torch.randn_like(param) * (torch.arange(999) > 9)
        optimizer.step()
        g = -param.grad if maximize else param.grad
        p = p - 0.01 * ((0.8 * m + 0.2 * g).sign() + 0.5 * p)
        m = 0.95 * m + 0.05 * g
    assert_close((param, optimizer.state[param]["exp_avg"]), (p, m))


@pytest.mark.parametrize("bad", [{"lr": -1}, {"betas": (0.9, 2)}, {"master_weight": True}])
def test_lion_names_a_bad_argument(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        FusedLion([parameter(3)], **bad)
