"""Show the CPU, instructions, threads and cache in use, and any setting that costs speed."""

import argparse
import os
import re
import sys
from collections.abc import Iterator
from importlib.metadata import version

import torch

from .. import __version__
from ..codegen import TARGET, cache
from ..codegen.parallel import start_threading_layer
from ..codegen.target import HOST
from ..integrations.loading import load
from ..runtime import machine
from ..runtime.threads import get_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="also say how this model runs")
    parser.add_argument("--file", metavar="NAME", help="the GGUF file, if MODEL has several")


def describe() -> dict[str, str]:
    backend = re.search(r"parallel backend: (.*)", torch.__config__.parallel_info())
    libraries = [f"{name} {version(name)}" for name in ("torch", "numba", "llvmlite", "numpy")]
    return {
        "CPU": f"{machine.cpu_name()} ({HOST.cpu})",
        "instructions": str(TARGET),
        "threads": str(torch.get_num_threads()),
        "threading layer": (
            f"Numba's ({start_threading_layer()})"
            if get_backend() == "numba"
            else f"torch's own pool ({backend[1] if backend else 'unknown'})"
        ),
        "versions": ", ".join(
            [f"numbakern {__version__}", *libraries, f"Python {sys.version.split()[0]}"]
        ),
    }


def warnings() -> Iterator[str]:
    threads, cores = torch.get_num_threads(), machine.usable_cores()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if threads == 1 and cores // ranks > 1:
        cause = (
            "torchrun sets OMP_NUM_THREADS=1"
            if "LOCAL_RANK" in os.environ
            else "torch has one thread"
        )
        yield f"{cause}, but there are cores for {cores // ranks:.0f}; set OMP_NUM_THREADS to that"
    if threads * ranks > max(cores, ranks):
        yield (
            f"{threads * ranks} threads share the {cores:g} cores that this process is "
            f"allowed; set OMP_NUM_THREADS={max(int(cores // ranks), 1)}"
        )
    if len(pools := machine.openmp_libraries()) > 1:
        yield f"two OpenMP pools compete ({', '.join(pools)}); set OMP_WAIT_POLICY=passive"
    if (nodes := machine.numa_nodes()) > 1:
        yield f"this process spans {nodes} NUMA nodes; run one on each, with numactl -N n -m n"
    if str(TARGET) != str(HOST):
        yield f"this CPU has {HOST}; unset NUMBAKERN_CPU and NUMBA_CPU_FEATURES to use it"
    if not cache.is_writable():
        yield "the cache cannot be written, so each process compiles; set NUMBAKERN_CACHE_DIR"


def run(arguments: argparse.Namespace) -> None:
    for name, value in (describe() | {"cache": str(cache.folder())}).items():
        print(f"{name + ':':<17}{value}")
    found = list(warnings())  # before gguf brings sentencepiece, whose OpenMP starts no pool here
    if arguments.model:
        model, _ = load(arguments.model, arguments.file)
        from ..integrations.transformers import which_path  # once transformers is checked

        print(f"{'model:':<17}{type(model).__name__}, {model.num_parameters():,} parameters")
        print(f"{'runs on:':<17}{which_path(model)}")
    for warning in found:
        print(f"warning: {warning}")
