"""Measure a model's tokens/s on this machine, or without one, the speed-up over torch."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path

import torch
from tqdm import tqdm

from ..engine.opening import positions_of
from ..integrations.loading import load
from ..runtime.machine import share_of_cores
from ..speedtest import models, report, suites
from .info import describe, warnings
from .loading import positive

QUIET_SHARE = 0.85  # one other busy thread among eight cores leaves about this
DEPTHS, SPARE_POSITIONS = (0, 512, 2048), 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help="as for generate")
    parser.add_argument("--file", metavar="NAME", help="which GGUF file, if MODEL has several")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf"
    )
    parser.add_argument(
        "--threads", type=positive, metavar="N", help="default: as many as torch uses"
    )
    parser.add_argument("--quick", action="store_true", help="a few cases only")


def _model_races(arguments: argparse.Namespace) -> list[suites.Race]:
    model, _ = load(arguments.model, arguments.file)
    from ..integrations.transformers import native  # once transformers is checked

    print(f"{type(model).__name__}, on {native.which_path(model)}", flush=True)
    positions = positions_of(model.config.get_text_config()) or sys.maxsize
    depths = [
        d for d in DEPTHS if not d or (d + SPARE_POSITIONS <= positions and not arguments.quick)
    ]
    prompt = min(models.WARM_UP_TOKENS if arguments.quick else models.PROMPT, positions - 1)
    return models.races(model, native.description_of(model), depths, prompt)


def run(arguments: argparse.Namespace) -> None:
    for path in filter(None, (arguments.json, arguments.plot)):  # now, not after two minutes
        if not path.parent.is_dir() or path.is_dir():
            raise FileNotFoundError(f"cannot write {path}; name a file in a folder that exists")
    if arguments.plot and arguments.plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--plot is {arguments.plot}; end it in .png, .svg or .pdf")
    if arguments.plot and not find_spec("matplotlib"):
        raise ImportError("--plot needs matplotlib; run: pip install matplotlib")
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    machine = describe()
    title = f"{machine['CPU']}, {machine['instructions']}, {machine['threads']} threads"
    print(title, *(f"warning: {warning}" for warning in warnings()), sep="\n", flush=True)

    if arguments.model:
        races = _model_races(arguments)
    else:
        races = suites.demo() if arguments.quick else suites.tour()
    shares = [share_of_cores(torch.get_num_threads())]
    shown = tqdm(races, "measuring", leave=False, disable=None)
    results = [result for race in shown for result in race()]
    shares.append(share_of_cores(torch.get_num_threads()))
    print(report.table(results))
    print("\nA ratio is that contender's time over ours. For the limit, it is the share we reach.")
    if min(shares) < QUIET_SHARE:
        machine["busy"] = (
            f"this machine is too busy for these ratios to mean anything: {machine['threads']} "
            f"threads got {min(shares):.0%} of their cores; stop other work, and measure again"
        )
        print(f"warning: {machine['busy']}")
    if arguments.json:
        arguments.json.write_text(report.as_json({"machine": machine, "results": results}))
    if arguments.plot:
        draw = report.plot_depths if arguments.model else report.plot
        draw(arguments.plot, title, results, list(dict.fromkeys(r.suite for r in results)))
