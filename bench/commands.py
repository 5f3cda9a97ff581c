"""How soon `numbakern generate FILE.gguf` prints its first token, with warm kernels."""

import compileall
import subprocess
import sys
import time

from bench import llama
from bench.threads import ROOT
from numbakern.speedtest.timing import OURS, Result

SUITE, IMPORTS, TURNS = "The command's first token", "import torch, numba", 7


def _until_output(*arguments):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        if not process.stdout.read(1):
            raise RuntimeError(f"{arguments} printed nothing")
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def first_token():
    """The quickest of several turns, since others' work only ever adds time."""
    path = llama.granite("Q4_K_M")
    compileall.compile_dir(ROOT / "numbakern", quiet=1)  # as pip does
    subprocess.run([sys.executable, "-m", "numbakern", "warmup", path], check=True)
    generate = "-m", "numbakern", "generate", path, "--prompt", "Hello", "--max-new-tokens", "4"
    sides = {OURS: generate, IMPORTS: ("-uc", f"{IMPORTS}; print()")}
    turns = [{name: _until_output(*sides[name]) for name in sides} for _ in range(TURNS)]
    for name in sides:
        yield Result(SUITE, "Granite Q4_K_M", 1, name, min(turn[name] for turn in turns))
