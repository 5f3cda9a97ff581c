"""Granite in int8 beside transformers and llama.cpp: memory, first token and quality."""

import os
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from functools import partial

import numba
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import llama, text
from numbakern import decoder
from numbakern.integrations.transformers import Int8Config, quantize_model
from numbakern.integrations.transformers.native import which_path
from numbakern.runtime.machine import process_bytes
from numbakern.speedtest.timing import OURS, Contender, Result, Skip, race
from synthetic.models import rounded

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"
NEW_TOKENS = 32
load = partial(AutoModelForCausalLM.from_pretrained, NAME)


def _generating(model, prompt, new_tokens, **options):
    ids = torch.tensor([prompt])
    counts = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    return Contender(
        torch.inference_mode()(lambda _: model.generate(ids, do_sample=False, **counts, **options))
    )


def _load_watching_memory():
    """The model, and by how much private memory rose at the most while it loaded."""
    before, peak, done = process_bytes("RssAnon"), [0], threading.Event()

    def watch():
        while not done.wait(0.005):
            peak[0] = max(peak[0], process_bytes("RssAnon"))

    threading.Thread(target=watch).start()
    try:
        return load(quantization_config=Int8Config()), peak[0] - before
    finally:
        done.set()


def _first_token_seconds(model):
    code = """if True:
        import sys, time, torch, numbakern.integrations.transformers
        from transformers import AutoModelForCausalLM
        start = time.perf_counter()
        model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
        model.generate(torch.tensor([[5] * 8]), max_new_tokens=1)
        print(time.perf_counter() - start)
    """
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return float(
            subprocess.run(
                [sys.executable, "-c", code, folder], capture_output=True, check=True
            ).stdout.split()[-1]
        )


def memory():
    ours, rise = _load_watching_memory()
    models = {OURS: ours, "transformers bf16": load()}
    sizes = {name: models[name].get_memory_footprint() for name in (OURS, "transformers bf16")}
    sizes |= {
        f"{OURS}, private peak while loading": rise,
        "one layer in bf16": sum(
            p.nbytes for p in models["transformers bf16"].model.layers[0].parameters()
        ),
    }
    if os.environ.get("GGUF"):
        sizes |= {f"llama.cpp {k}": llama.granite(k).stat().st_size for k in ("Q8_0", "Q4_0")}
    yield from (
        Result("Granite memory, GB", "weights", 0, name, value=size / 1e9)
        for name, size in sizes.items()
    )
    yield Result("Start-up", "saved Granite, first token", 0, OURS, _first_token_seconds(ours))


def _decode_when_asked():
    """In a process whose own code has started one of Numba's threading layers."""
    numba.njit(parallel=True)(lambda a: (a + 1).sum())(np.ones(9))
    decode = _generating(load(quantization_config=Int8Config()), [5], NEW_TOKENS).run
    for _ in sys.stdin:
        decode(0)
        print(numba.threading_layer(), flush=True)


def threading_layers():
    def start(layer):
        child = stack.enter_context(
            subprocess.Popen(
                [sys.executable, "-c", "import bench.model; bench.model._decode_when_asked()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"NUMBA_THREADING_LAYER": layer},
                text=True,
            )
        )

        def run(_):
            print(file=child.stdin, flush=True)
            assert child.stdout.readline().strip() == layer

        return Contender(run)

    with ExitStack() as stack:
        entrants = {layer: partial(start, layer) for layer in ("workqueue", "omp")}
        yield from race(
            "Granite beside Numba's layers, tokens/s", "decode", NEW_TOKENS, entrants, 15
        )


def quality():
    rows = text.tokens(AutoTokenizer.from_pretrained(NAME), 16, 512)
    experts_only = partial(Int8Config, linears=False)

    def of(model):
        return torch.inference_mode()(lambda row: model(row[None]).logits[0].float())

    def all_int8(is_native):
        model = load(quantization_config=Int8Config())
        if (path := which_path(model)) != "the native decoder":
            raise RuntimeError(f"the int8 model runs on {path}")

        def logits_of(row):
            decoder.set_enabled(is_native)
            try:
                return of(model)(row)
            finally:
                decoder.set_enabled(True)

        return logits_of

    def llama_cpp():
        model = llama.Llama(llama.granite("Q8_0"), 512)
        return lambda row: model.clear() or torch.tensor(model.feed([row.tolist()], keeps_all=True))

    builders = {
        "fp32": lambda: of(load(dtype=torch.float32)),
        "int8 experts in plain torch": lambda: of(
            rounded(load(dtype=torch.float32), experts_only())
        ),
        "int8 experts": lambda: of(quantize_model(load(dtype=torch.float32), experts_only())),
        "int8 experts and activations": lambda: of(
            quantize_model(load(dtype=torch.float32), experts_only(activation_dtype=torch.int8))
        ),
        "all int8, bf16 around": partial(all_int8, True),
        "all int8, bf16 around, no decoder": partial(all_int8, False),
        "llama.cpp Q8_0": llama_cpp,
    }
    exact = []
    for name, build in builders.items():
        try:
            logits_of, divergence, loss = build(), 0.0, 0.0
        except (Skip, ImportError) as reason:
            yield Result(
                "Granite quality", "KL from fp32", rows.numel(), name, note=f"skipped: {reason}"
            )
            continue
        for number, row in enumerate(rows):
            logs = logits_of(row).log_softmax(-1)
            exact += [logs] * (name == "fp32")
            divergence += float(
                (exact[number].exp() * (exact[number] - logs)).sum(-1).mean()
            ) / len(rows)
            loss += torch.nn.functional.nll_loss(logs[:-1], row[1:]) / len(rows)
        del logits_of
        yield Result("Granite quality", "KL from fp32", rows.numel(), name, value=divergence)
        yield Result("Granite quality", "perplexity", rows.numel(), name, value=float(loss.exp()))
