"""Who runs the kernels: the two backends and `numbakern.arrays`, and a machine that is busy."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from statistics import mean, median

import numpy as np
import torch

from numbakern import arrays
from numbakern.optim import FusedAdamW
from numbakern.runtime import stalls
from numbakern.speedtest import layers, optimizers
from numbakern.speedtest.timing import OURS, Contender, Result, race, with_numba

ARRAYS = f"{OURS}.arrays"


def _adam_on_arrays(param):
    views = np.from_dlpack(param.detach()), np.from_dlpack(param.grad)
    moments = [np.full_like(views[0], 1e-6) for _ in range(2)]
    return Contender(lambda turn: arrays.adam_step(*views, *moments, turn + 1))


def _moe_on_arrays(layer):
    weights = [t.numpy() for t in (layer.gate.weight.float(), *layer.cond_ffn.tensors()[:6])]
    top_k = layer.num_activated_experts
    return lambda x: torch.from_numpy(arrays.moe_feed_forward(x.float().numpy(), *weights, top_k))


@torch.no_grad()
def backends():
    params = optimizers.parameters([1 << 26])
    entrants = with_numba({OURS: optimizers.entrants(params)[OURS]})
    entrants[ARRAYS] = lambda: _adam_on_arrays(params[0])
    yield from race("Backends", "AdamW, 1 x 64M float32", 1 << 26, entrants, 3)
    for name, shape in layers.SHAPES.items():
        found = layers.MoEWorkload(shape).entrants({OURS: layers.ours, ARRAYS: _moe_on_arrays}, 1)
        entrants = with_numba({key: found[key] for key in (OURS, ARRAYS)})
        yield from race("Backends", f"MoE {name}, 1 token", 1, entrants, 3)


@torch.no_grad()
def _time_when_asked():
    """For each line of input, which names the work, print a second's worth of its times."""
    if os.environ.get("OMP_WAIT_POLICY"):
        stalls.MAX_REST = 0  # so that the setting alone is at work
    layer = layers.MoEWorkload(layers.SHAPES["Granite"]).contender(layers.ours, 1).run
    step = FusedAdamW(optimizers.parameters([1 << 16] * 200)).step
    calls = {"MoE Granite, 1 token": layer, "AdamW, 200 x 64K": lambda _: step()}
    for turn in range(30):
        for call in calls.values():
            call(turn)
    print(json.dumps(list(calls)), flush=True)
    for line in sys.stdin:
        times = []
        while sum(times) < 1:
            start = time.perf_counter()
            calls[line.strip()](len(times))
            times.append(time.perf_counter() - start)
        print(json.dumps(times), flush=True)


def busy_machine():
    """Means, since a median would hide the calls that lose a time slice."""

    def start(code, **environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        usual = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
        child = subprocess.Popen([sys.executable, "-c", code], env=usual | environment, **pipes)
        stack.enter_context(child)
        stack.callback(child.kill)
        return child

    with ExitStack() as stack:
        code = "import bench.threads; bench.threads._time_when_asked()"
        children = {
            OURS: start(code),
            f"{OURS}, passive OpenMP": start(code, OMP_WAIT_POLICY="passive"),
        }
        works, _ = (json.loads(child.stdout.readline()) for child in children.values())
        for loops in (1, 2, 3):
            start("while True: pass")
            for work in works:
                times = {name: [] for name in children}
                for name, child in list(children.items()) * 3:
                    print(work, file=child.stdin, flush=True)
                    times[name] += json.loads(child.stdout.readline())
                for name, samples in times.items():
                    note = f"median {median(samples) * 1e3:.3g} ms"
                    case = f"{work}, {loops} busy"
                    yield Result("Beside busy loops", case, loops, name, mean(samples), note=note)
