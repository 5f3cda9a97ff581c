"""A process that times some work whenever it is asked, so that several can take turns.

It uses only names that the last release has too, since it also runs on that.
"""

import json
import os
import subprocess
import sys
import time
from functools import lru_cache, partial

import torch

import numbakern
from numbakern.speedtest import layers, optimizers


def _step(tensors, size, dtype=torch.float32, **options):
    step = numbakern.optim.FusedAdamW(
        optimizers.parameters([size] * tensors, dtype), **options
    ).step
    return lambda _: step()


def _sparse_step():
    table, rows = torch.randn(100_000, 64), torch.randint(100_000, (1, 16_384))
    table.grad = torch.sparse_coo_tensor(
        rows, torch.randn(16_384, 64), table.shape, check_invariants=True
    )
    step = numbakern.optim.FusedSparseAdam([table]).step
    return lambda _: step()


def _forward(workload, tokens):
    return workload().contender(layers.ours, tokens).run


def _moe(name):
    return layers.MoEWorkload(layers.SHAPES[name])


def _training(tokens):
    work = _moe("Granite")
    x = work.inputs(tokens)[0].clone().requires_grad_()
    run = torch.enable_grad()(lambda layer: layer(x).sum().backward())
    return lambda turn: run(work.layers[turn % len(work.layers)])


def _model(prompt, answer):
    from transformers import AutoConfig, AutoModelForCausalLM

    from numbakern.integrations.transformers import quantize_model

    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 6}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 12_288}
    config = AutoConfig.for_model(
        "granitemoe", num_local_experts=32, num_experts_per_tok=8, **sizes
    )
    model = quantize_model(AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval())
    ids = torch.randint(3, 12_288, (64, 1, prompt))
    options = {"min_new_tokens": answer, "max_new_tokens": answer, "pad_token_id": 0}
    return lambda turn: model.generate(ids[turn % 64], do_sample=False, **options)


WORKS = {
    "AdamW, 1000 x 1K": partial(_step, 1000, 1 << 10),
    "AdamW, 1 x 1K": partial(_step, 1, 1 << 10),
    "AdamW, 1 x 128K": partial(_step, 1, 1 << 17),
    "AdamW, 200 x 64K": partial(_step, 200, 1 << 16),
    "AdamW with clipping, 200 x 64K": partial(_step, 200, 1 << 16, max_grad_norm=1.0),
    "AdamW, 1 x 64M bf16": partial(_step, 1, 1 << 26, torch.bfloat16),
    "Sparse Adam, 16K lookups": _sparse_step,
    "Linear 1024 x 1024, 1 token": partial(_forward, partial(layers.LinearWorkload, 1024, 1024), 1),
    "MoE Granite, 1 token": partial(_forward, partial(_moe, "Granite"), 1),
    "MoE Granite, 16 tokens": partial(_forward, partial(_moe, "Granite"), 16),
    "MoE Granite, 512 tokens": partial(_forward, partial(_moe, "Granite"), 512),
    "MoE Granite, 64 tokens and back": partial(_training, 64),
    "MoE Mixtral, 1 token": partial(_forward, partial(_moe, "Mixtral"), 1),
    "Six Granite layers, an answer of 16": partial(_model, 1, 16),
    "Six Granite layers, a prompt of 256": partial(_model, 256, 1),
}


@lru_cache(maxsize=2)
def _ready(work):
    torch.manual_seed(0)
    call = WORKS[work]()
    for turn in range(3):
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
