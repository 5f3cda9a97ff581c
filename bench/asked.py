"""A process that times some work whenever it is asked, so that several can take turns.

It uses only names that the last release has too, since it also runs on that.
"""

import json
import os
import subprocess
import sys
import time
from functools import cache

import torch

import numbakern
from numbakern.speedtest import layers, optimizers


def _layer():
    return layers.MoEWorkload(layers.SHAPES["Granite"]).contender(layers.ours, 1).run


def _step():
    step = numbakern.optim.FusedAdamW(optimizers.parameters([1 << 16] * 200)).step
    return lambda _: step()


WORKS = {"MoE Granite, 1 token": _layer, "AdamW, 200 x 64K": _step}


@cache
def _ready(work):
    call = WORKS[work]()
    for turn in range(30):
        call(turn)
    return call


@torch.no_grad()
def _answer():
    turn = 0
    for line in sys.stdin:
        (work, seconds), times = json.loads(line), []
        call, stop = _ready(work), time.perf_counter() + seconds
        while (start := time.perf_counter()) < stop or not times:
            call(turn := turn + 1)
            times.append(time.perf_counter() - start)
        print(json.dumps(times), flush=True)


def start(stack, folder, first="", **environment):
    """A function of a work's name and some seconds, which gives the times of its calls in them.

    The process runs the code `first`, on the package in `folder`, until `stack` closes.
    """
    usual = {key: value for key, value in os.environ.items() if key != "OMP_WAIT_POLICY"}
    code = f"{first}\nimport runpy; runpy.run_path({__file__!r}, run_name='__main__')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    child = subprocess.Popen(
        [sys.executable, "-c", code], cwd=folder, env=usual | environment, **pipes
    )
    stack.enter_context(child)
    stack.callback(child.kill)

    def ask(work, seconds):
        print(json.dumps([work, seconds]), file=child.stdin, flush=True)
        return json.loads(child.stdout.readline())

    return ask


def keep_a_core_busy(stack):
    child = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
    stack.callback(child.kill)


if __name__ == "__main__":
    assert os.path.samefile(numbakern.__path__[0], "numbakern")
    _answer()
