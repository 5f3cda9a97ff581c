"""A kernel runs its own code, whatever it is called and whatever came before."""

import sys
import types
from typing import NamedTuple

import pytest
import torch
from numba.extending import is_jitted, overload

from numbakern.cli import warmup
from numbakern.codegen import FLOAT16, Native, Singles, identity, inline, kernel, packer
from numbakern.decoder.kernels import decoding, heads, prompts
from numbakern.quantized.formats import WEIGHT_FORMATS
from tests.support import run_kernel


class Job(NamedTuple):
    times: int
    is_doubled: bool
    lr: float
    out: Singles = 0


def result(function):
    """What it makes of a 1, in a new kernel."""

    def task(job: Job, _: int) -> None:
        job.out[0] = function(1.0, job)

    out = torch.zeros(1)
    run_kernel(kernel(task), Job(3, True, 1, out.data_ptr()))
    return out.item()


def notebook(formula, **names):
    names |= {"__name__": "__main__", "inline": inline}
    exec(f"@inline\ndef helper(g, job):\n    return {formula}", names)
    return names


def test_functions_of_one_name_with_no_file():
    assert [result(notebook(f"g * {n}")["helper"]) for n in (2, 3, 2)] == [2, 3, 2]


def test_what_a_function_refers_to_counts():
    names = notebook("g * GAIN")
    for names["GAIN"] in (2.0, 5.0):
        assert result(names["helper"]) == names["GAIN"]
    for gain in (2.0, 7.0):
        settings = types.ModuleType("settings")
        settings.GAIN, settings.scaled = gain, inline(eval(f"lambda x: x * {gain}", {}))
        for formula in ("g * settings.GAIN", "settings.scaled(g)"):
            assert result(notebook(formula, settings=settings)["helper"]) == gain
    assert "settings" not in sys.modules


def test_fields_are_bound_by_name_and_type():
    assert result(notebook("job.times * job.lr * (2 if job.is_doubled else 1)")["helper"]) == 6
    other_order = types.SimpleNamespace(out=0, lr=0.5, is_doubled=False, times=5)
    assert packer(Job)(other_order) == packer(Job)(Job(5, False, 0.5))
    with pytest.raises(TypeError, match=r"Job\.times cannot be 2\.5"):
        packer(Job)(Job(2.5, True, 1))


def test_an_overload_counts_and_not_only_its_stub():
    for gain in (2.0, 5.0):
        stub = eval("lambda: None", {})
        overload(stub)(eval(f"lambda: lambda: {gain}", {}))
        assert result(notebook("g * gain()", gain=stub)["helper"]) == gain


def test_every_kernel_of_ours_has_a_steady_key_of_its_own():
    """One that held something which the key cannot see into would be compiled by every process."""
    wide = heads.Heads(64)
    attention = decoding.decode_kernel(FLOAT16, wide), prompts.prompt_kernel(FLOAT16, wide)
    formats = [k for name in WEIGHT_FORMATS if name != "int8" for k in warmup.format_kernels(name)]
    ours = {*warmup.layer_kernels(), *warmup.optimizer_kernels(), *formats, *attention}
    modules = [module for name, module in sys.modules.items() if name.startswith("numbakern.")]
    members = [each for module in modules for each in vars(module).values()]
    ours |= {each for each in members if isinstance(each, Native)}
    symbols, loops = [kernel.symbol for kernel in ours], [*filter(is_jitted, members)]
    digests = [*map(identity.digest, loops)]
    identity._record.cache_clear()
    assert symbols == [kernel.symbol for kernel in ours]
    assert digests == [*map(identity.digest, loops)]
    assert len(set(symbols)) == len(ours)
