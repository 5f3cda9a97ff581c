"""A rule outside the package runs its own code, whatever it is called and whatever came before."""

import sys
import types
from typing import NamedTuple

import pytest
import torch
from numba.extending import overload

from numbakern.cli import warmup
from numbakern.codegen import FLOAT16, inline
from numbakern.decoder.kernels import decoding, prompts
from numbakern.optim.base import FusedOptimizer
from numbakern.optim.rule import Rule
from numbakern.quantized.formats import WEIGHT_FORMATS
from tests.support import parameter


class Hyperparameters(NamedTuple):
    times: int
    is_doubled: bool
    lr: float
    weight_decay: float = 0
    flush: bool = False


@inline
def nothing(h, progress):
    return 0.0


def stepped(update, read=lambda _: Hyperparameters(3, True, 1)):
    """A parameter of 0 after one step, with a gradient of 1."""

    class Optimizer(FusedOptimizer, torch.optim.SGD):
        _rule = Rule("same name", Hyperparameters, read, lambda _: (), nothing, update)
        _torch_class = torch.optim.SGD

    Optimizer([param := parameter(5, value=0.0, grad=1.0)]).step()
    return param[0].item()


def notebook(formula, **names):
    names |= {"__name__": "__main__", "inline": inline}
    exec(f"@inline\ndef rule(p, g, a, b, c, h, _):\n    return p + {formula}, a, b, c", names)
    return names


def test_rules_of_one_name_with_no_file():
    assert [stepped(notebook(f"g * {n}")["rule"]) for n in (2, 3, 2)] == [2, 3, 2]


def test_what_a_rule_refers_to_counts():
    names = notebook("g * GAIN")
    for names["GAIN"] in (2.0, 5.0):
        assert stepped(names["rule"]) == names["GAIN"]
    for gain in (2.0, 7.0):
        settings = types.ModuleType("settings")
        settings.GAIN, settings.scaled = gain, inline(eval(f"lambda x: x * {gain}", {}))
        for formula in ("g * settings.GAIN", "settings.scaled(g)"):
            assert stepped(notebook(formula, settings=settings)["rule"]) == gain
    assert "settings" not in sys.modules


@inline
def by_the_record(p, g, a, b, c, h, _):
    return p + g * (h.times * h.lr * (2 if h.is_doubled else 1)), a, b, c


def test_hyperparameters_are_bound_by_name_and_type():
    assert stepped(by_the_record) == 6
    other_order = {"lr": 0.5, "flush": 0, "weight_decay": 0, "is_doubled": False, "times": 5}
    assert stepped(by_the_record, lambda _: types.SimpleNamespace(**other_order)) == 2.5
    with pytest.raises(TypeError, match=r"Hyperparameters\.times cannot be 2\.5"):
        stepped(by_the_record, lambda _: Hyperparameters(2.5, True, 1))


def test_an_overload_counts_and_not_only_its_stub():
    for gain in (2.0, 5.0):
        stub = eval("lambda: None", {})
        overload(stub)(eval(f"lambda: lambda: {gain}", {}))
        assert stepped(notebook("g * gain()", gain=stub)["rule"]) == gain


def test_every_kernel_of_ours_has_a_steady_key_of_its_own():
    """One that held something which the key cannot see into would be compiled by every process."""
    attention = decoding.decode_kernel(FLOAT16, 64), prompts.prompt_kernel(FLOAT16, 64)
    formats = [k for name in WEIGHT_FORMATS if name != "int8" for k in warmup.format_kernels(name)]
    ours = {*warmup.layer_kernels(), *warmup.optimizer_kernels(), *formats, *attention}
    symbols = [kernel.symbol for kernel in ours]
    assert symbols == [kernel.symbol for kernel in ours]
    assert len(set(symbols)) == len(ours)
