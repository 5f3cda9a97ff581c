"""Who runs the kernels: the two backends and `numbakern.arrays`, and a machine that is busy."""

from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import mean, median

import numpy as np
import torch

from bench import asked
from numbakern import arrays
from numbakern.speedtest import layers, optimizers
from numbakern.speedtest.timing import OURS, Contender, Result, race, with_numba

ARRAYS = f"{OURS}.arrays"
ROOT = Path(__file__).parent.parent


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


def busy_machine():
    """Means, since a median would hide the calls that lose a time slice."""
    never_rest = "from numbakern.runtime import stalls; stalls.record[stalls.MAX_REST] = 0"
    with ExitStack() as stack:
        children = {
            OURS: asked.start(stack, ROOT),
            f"{OURS}, passive OpenMP": asked.start(
                stack, ROOT, never_rest, OMP_WAIT_POLICY="passive"
            ),
        }
        for ask, work in product(children.values(), asked.WORKS):
            ask(work, 0)
        for loops in (1, 2, 3):
            asked.keep_a_core_busy(stack)
            for work in asked.WORKS:
                times = {name: [] for name in children}
                for name, ask in list(children.items()) * 3:
                    times[name] += ask(work, 1)
                for name, samples in times.items():
                    note = f"median {median(samples) * 1e3:.3g} ms"
                    case = f"{work}, {loops} busy"
                    yield Result("Beside busy loops", case, loops, name, mean(samples), note=note)
