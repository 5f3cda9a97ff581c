"""The int8 layers beside every peer, their backward pass and their memory."""

import os
import tracemalloc
from functools import partial

import torch

from bench import peers
from numbakern.runtime import scratch
from numbakern.speedtest import layers as shared
from numbakern.speedtest.suites import layer_races, optimizer_race
from numbakern.speedtest.timing import OURS, Contender, Result, race


def moe(name):
    races = layer_races(name, (1,), 1.5, peers.ONE_TOKEN_BUILDERS)
    for run in (*races, *layer_races(name, (4, 16, 64, 512, 4096), 0.7, peers.MOE_BUILDERS)):
        yield from run()


def linear():
    for name in ("4096 x 4096", "11008 x 4096"):
        for run in layer_races(name, (1, 512), 1.5):
            yield from run()


def _scratch_megabytes(layer, x):
    """Scratch comes from numpy, which reports to tracemalloc. The output is left out."""
    scratch._kept.clear()
    tracemalloc.start()
    layer(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def _timed(function):
    return Contender(lambda _: function())


def scaling():
    for name, shape in shared.SHAPES.items():
        layer = shared.MoEWorkload(shape).layers[0]
        x = torch.randn(5120, shape.dim).bfloat16()
        few = x[:512].clone().requires_grad_()
        y = layer(few)
        calls = {
            "forward": partial(layer, x[:512]),
            "backward": partial(torch.autograd.grad, y, few, x[:512], retain_graph=True),
            "forward, 5,120 tokens": partial(layer, x),
        }
        yield from race(
            "MoE passes", name, 512, {key: partial(_timed, call) for key, call in calls.items()}, 1
        )
        for tokens in (1, 5120):
            yield Result(
                "MoE scratch, MB",
                f"{name}, {tokens}",
                tokens,
                OURS,
                value=_scratch_megabytes(layer, x[:tokens]),
            )


def narrowed(label):
    """Under a limit that the environment sets. ggml and ONNX Runtime cannot be held to AVX2."""
    is_narrow = "NUMBAKERN_CPU" in os.environ
    builders = {
        n: b for n, b in peers.MOE_BUILDERS.items() if n not in ("torch bf16", "torch _int_mm")
    }
    races = [
        optimizer_race("AdamW", 200, 1 << 16, 1, dtype) for dtype in (torch.float32, torch.bfloat16)
    ]
    for run in (*races, *layer_races("Granite", (1, 16, 512), 0.7, builders)):
        for result in run():
            result.suite, result.case = label, f"{result.suite}, {result.case}"
            if is_narrow and result.contender.startswith(("ggml", "ONNX")):
                result.note = "not limited"
            yield result
