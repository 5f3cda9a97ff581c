"""Granite's Q4_K_M file: how soon it answers, in how much memory, and how exactly."""

import json
import os
import subprocess
import sys
import tempfile

import torch

import numbakern
from bench import llama, text
from numbakern.speedtest.timing import OURS, Result

_START = """
import json, sys, time, torch, numbakern
import numbakern.integrations.transformers.pretrained
from transformers import GraniteMoeForCausalLM, PreTrainedTokenizerFast
from numbakern.runtime.machine import process_bytes

found, before, start = {}, process_bytes("RssAnon"), time.perf_counter()
model, _ = numbakern.load(sys.argv[1])
found["loading, s"] = time.perf_counter() - start
found["private memory after loading, MB"] = (process_bytes("RssAnon") - before) / 1e6
start = time.perf_counter()
model.generate(torch.tensor([[5] * 20]), max_new_tokens=2)
found["first two tokens, s"] = time.perf_counter() - start
if sys.argv[2] == "warm":
    model.generate(torch.randint(9999, (1, 512)), max_new_tokens=2)  # which maps all the weights
    before = process_bytes("VmRSS") - process_bytes("RssAnon") + before
    model.generate(torch.randint(9999, (1, 8192)), max_new_tokens=2)
    cache = 24 * 2 * 8192 * 512 * 2
    extra = process_bytes("VmHWM") - before - cache
    found["peak at depth 8,192 beyond weights and cache, MB"] = extra / 1e6
print(json.dumps(found))
"""


def _start_up(path):
    with tempfile.TemporaryDirectory() as folder:
        for state in ("cold", "warm"):
            command, where = (
                [sys.executable, "-c", _START, path, state],
                {"NUMBAKERN_CACHE_DIR": folder},
            )
            found = json.loads(subprocess.check_output(command, env=os.environ | where))
            for measure, value in found.items():
                yield Result(
                    "Granite Q4_K_M, starting", f"{state} kernel cache", 0, measure, value=value
                )


@torch.no_grad()
def loading_and_quality():
    path = llama.granite("Q4_K_M")
    yield from _start_up(path)
    (ours, tokenizer), exact = numbakern.load(path), numbakern.load(path)[0].dequantize()
    precise, peer = numbakern.load(path, activation_dtype=torch.int16)[0], llama.Llama(path, 512)
    contenders = {
        OURS: lambda row: ours(row[None]).logits[0],
        f"{OURS}, int16 activations": lambda row: precise(row[None]).logits[0],
        "llama.cpp": lambda row: (
            peer.clear() or torch.tensor(peer.feed([row.tolist()], keeps_all=True))
        ),
    }
    divergences = {name: [] for name in contenders}
    for row in text.tokens(tokenizer, 8, 512):
        logs = exact(row[None]).logits[0].log_softmax(-1)
        for name, logits_of in contenders.items():
            divergences[name].append((logs.exp() * (logs - logits_of(row).log_softmax(-1))).sum(-1))
    for name, rows in divergences.items():
        for case, value in {
            "mean": torch.cat(rows).mean(),
            "median": torch.cat(rows).median(),
        }.items():
            yield Result(
                "Granite Q4_K_M, KL from its weights in fp32", case, 4096, name, value=float(value)
            )
