"""What `numbakern finetune` needs for 2,048 tokens at Qwen3.5-35B-A3B's shape, in Q4_K_M.

It trains random files of four and of eight layers, and carries the difference on to all forty.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from bench import real_sizes
from numbakern.speedtest.timing import OURS, Result

SUITE, TOKENS, LAYERS = "Fine-tuning Qwen3.5-35B-A3B's shape, GB", 2048, 40
MEASURED = (4, 8)  # three delta nets and attention, once and twice
VOCABULARY = 248_320


def _private_peak(*arguments):
    """Of the memory that is no mapped file. The system keeps no peak of that alone."""
    child, peak = subprocess.Popen([sys.executable, "-m", "numbakern", *map(str, arguments)]), 0
    while child.poll() is None:
        found = re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{child.pid}/status").read_text())
        peak = max(peak, 1024 * int(found[1]) if found else 0)
        time.sleep(0.005)
    if child.returncode:
        raise RuntimeError("finetune failed")
    return peak


def _measure(layers):
    """In the second step, Adam's state is there too. Every token is learned."""
    shape = real_sizes.SHAPES["Qwen3.5-35B-A3B"]._replace(layers=layers, vocabulary=VOCABULARY)
    with tempfile.TemporaryDirectory() as name:
        path, data = real_sizes.written(Path(name, "model.gguf"), shape), Path(name, "data.jsonl")
        data.write_text(
            json.dumps({"text": "".join(map(chr, torch.randint(33, 127, (2 * TOKENS,))))})
        )
        flags = "--steps", 2, "--max-tokens", TOKENS, "--too-long", "cut"
        return path.stat().st_size, _private_peak("finetune", path, data, Path(name, "out"), *flags)


def qwen3_5():
    torch.manual_seed(0)
    found = {n: torch.tensor(_measure(n), dtype=torch.float64) / 1e9 for n in MEASURED}
    few, more = MEASURED
    each = (found[more] - found[few]) / (more - few)
    cases = {f"{n} layers": found[n] for n in MEASURED} | {"a further layer": each}
    cases[f"{LAYERS} layers"] = found[more] + (LAYERS - more) * each
    for case, parts in cases.items():
        file, private = parts.tolist()
        for name, value in {"mapped file": file, "private": private, OURS: file + private}.items():
            yield Result(SUITE, case, TOKENS, name, value=value)
