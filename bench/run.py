"""Measure everything, or some sections, into one results file; then rewrite the docs from it.

python -m bench.run [SECTION ...]
"""

import argparse
import importlib
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from bench import publish
from bench.targets import ON_AVX2
from numbakern.cli.info import describe
from numbakern.speedtest import report

AVX2_ONLY = {
    "NUMBAKERN_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
}
ALSO_ON_AVX2 = {  # name: module, function. Each has a second section, whose name ends in "-avx2".
    "sparse": ("recommenders", "tables"),
    "recommender": ("recommenders", "iterations"),
    "step-sizes": ("steps", "sizes"),
    "step-bits": ("steps", "narrow"),
    "step-rules": ("steps", "rules"),
}
# name: module, function, arguments, environment. Each runs in a process of its own.
SECTIONS = {
    "adamw": ("optimizers", "adamw", (), {}),
    "options": ("optimizers", "options", (), {}),
    "iterations": ("optimizers", "iterations", (), {"MAX_COMPILED_TENSORS": "200"}),
    **{name: (*place, (), {}) for name, place in ALSO_ON_AVX2.items()},
    **{f"{name}-avx2": (*place, (ON_AVX2,), AVX2_ONLY) for name, place in ALSO_ON_AVX2.items()},
    "state-size": ("steps", "state_size", (), {}),
    "convergence": ("convergence", "curves", (), {}),
    "granite": ("layers", "moe", ("Granite",), {}),
    "qwen3": ("layers", "moe", ("Qwen3",), {}),
    "mixtral": ("layers", "moe", ("Mixtral",), {}),
    "formats": ("formats", "beside_ggml", (), {}),
    "other-formats": ("formats", "other_types", (), {}),
    "linear": ("layers", "linear", (), {}),
    "scaling": ("layers", "scaling", (), {}),
    "avx2": ("layers", "narrowed", ("AVX2 alone",), AVX2_ONLY),
    "one-thread": ("layers", "narrowed", ("One thread",), {"OMP_NUM_THREADS": "1"}),
    "model": ("model", "memory", (), {}),
    "decoding": ("decoding", "beside_llama_cpp", (), {}),
    "shapes": ("shapes", "beside_llama_cpp", (), {}),
    "gpt-fast": ("gpt_fast", "beside_the_compiler", (), {}),
    "serving": ("serving", "beside_llama_server", (), {}),
    "sampling": ("sampling", "one_token", (), {}),
    "gguf": ("gguf_model", "loading_and_quality", (), {}),
    "quality": ("model", "quality", (), {}),
    "finetuning": ("finetuning", "speed_and_memory", (), {}),
    "unmerged": ("finetuning", "unmerged", (), {}),
    "finetuning-quality": ("finetuning", "quality", (), {}),
    "task": ("task", "learning", (), {}),
    "training-memory": ("training_memory", "qwen3_5", (), {}),
    "threading": ("model", "threading_layers", (), {}),
    "backends": ("threads", "backends", (), {}),
    "busy": ("threads", "busy_machine", (), {}),
    "start-up": ("processes", "start_up", (), {}),
    "first-token": ("commands", "first_token", (), {}),
    "compiling": ("commands", "compiling", (), {}),
    "release": ("regressions", "in_one_process", (), {}),
    "release-processes": ("regressions", "in_several", (), {}),
    "serial": ("processes", "serial_share", (), {}),
    "ranks": ("processes", "two_ranks", (), {}),
    "replay": ("replay", "estimates", (), {}),
}
PEERS = (
    "transformers",
    "deepspeed",
    "bitsandbytes",
    "fbgemm_gpu_cpu",
    "onnxruntime",
    "llama_cpp_python",
)


def measure(section: str, path: Path) -> None:
    module, function, arguments, _ = SECTIONS[section]
    machine = describe()
    installed = {d.name.lower().replace("-", "_"): d.version for d in metadata.distributions()}
    machine["peers"] = ", ".join(f"{name} {installed[name]}" for name in PEERS if name in installed)
    sections, results = json.loads(path.read_text()) if path.exists() else {}, []
    sections[section] = {"machine": machine, "results": results}
    for result in getattr(importlib.import_module(f"bench.{module}"), function)(*arguments):
        results.append(result)  # and saved at once, since a section can take half an hour
        path.write_text(report.as_json({n: sections[n] for n in SECTIONS if n in sections}))
    print(report.table(results), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument(
        "--out", type=Path, default=publish.RESULTS, help="another file leaves the docs alone"
    )
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    if arguments.here:
        return measure(arguments.sections[0], arguments.out)
    for section in arguments.sections or SECTIONS:
        command = [sys.executable, "-m", "bench.run", section, "--here", "--out", arguments.out]
        subprocess.run(command, env=os.environ | SECTIONS[section][3], check=True)
    if arguments.out == publish.RESULTS:
        publish.main()


if __name__ == "__main__":
    main()
