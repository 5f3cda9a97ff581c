"""How soon `numbakern generate FILE.gguf` prints its first token, and how long it compiles."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from bench import llama, regressions, released
from bench.threads import ROOT
from numbakern.speedtest.timing import OURS, Result

SUITE, IMPORTS, TURNS = "The command's first token", "import torch, numba", 7
COMPILING, RELEASED = "Compiling for a first answer", f"{OURS} at {regressions.COMMIT}"


def _until_output(*arguments):
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        if not process.stdout.read(1):
            raise RuntimeError(f"{arguments} printed nothing")
        seconds = time.perf_counter() - start
        process.stdout.read()
    return seconds


def _generate(path):
    return "-m", "numbakern", "generate", path, "--prompt", "Hello", "--max-new-tokens", "4"


def _compiling_seconds(folder):
    """What a whole run takes longer with an empty cache than with a full one."""
    command, times = [sys.executable, *_generate(llama.granite("Q4_K_M"))], []
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBAKERN_CACHE_DIR": cache, "PYTHONPATH": str(folder)}
        for _ in range(2):
            start = time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
            times.append(time.perf_counter() - start)
    return times[0] - times[1]


def compiling():
    with tempfile.TemporaryDirectory() as folder:
        released.unpack(regressions.COMMIT, folder)
        sides = {OURS: ROOT, RELEASED: folder}
        for place in sides.values():
            compileall.compile_dir(f"{place}/numbakern", quiet=1)
        turns = [{name: _compiling_seconds(sides[name]) for name in sides} for _ in range(3)]
    for name in sides:
        yield Result(COMPILING, "Granite Q4_K_M", 1, name, median(turn[name] for turn in turns))


def first_token():
    """The quickest of several turns, since others' work only ever adds time."""
    path = llama.granite("Q4_K_M")
    compileall.compile_dir(ROOT / "numbakern", quiet=1)  # as pip does
    subprocess.run([sys.executable, "-m", "numbakern", "warmup", path], check=True)
    sides = {OURS: _generate(path), IMPORTS: ("-uc", f"{IMPORTS}; print()")}
    turns = [{name: _until_output(*sides[name]) for name in sides} for _ in range(TURNS)]
    for name in sides:
        yield Result(SUITE, "Granite Q4_K_M", 1, name, min(turn[name] for turn in turns))
