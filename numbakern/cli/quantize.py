"""Quantise a Hugging Face model to int8, and save it with its tokenizer."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from ..runtime.interrupts import uninterrupted
from . import models


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument("--overwrite", action="store_true", help="replace the model that OUT holds")


def _check_destination(out: Path, arguments: argparse.Namespace) -> None:
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    if not arguments.overwrite:
        raise FileExistsError(f"{out} exists; choose another folder, or pass --overwrite")
    if Path(arguments.model).resolve().is_relative_to(out):
        raise ValueError(f"{out} holds the float model itself; choose another folder")
    if not (out / "config.json").is_file():
        raise FileExistsError(f"{out} does not hold a model, so --overwrite will not remove it")


def run(arguments: argparse.Namespace) -> None:
    out = arguments.out.resolve()
    _check_destination(out, arguments)
    out.parent.mkdir(parents=True, exist_ok=True)
    # Everything is written beside OUT and renamed at the end, so OUT is never half a checkpoint.
    work = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that `finally` runs
    try:
        model = models.load(arguments)
        model.save_pretrained(work / "new")
        if (tokenizer := models.tokenizer(arguments.model)) is not None:
            tokenizer.save_pretrained(work / "new")
        _check_destination(out, arguments)
        with uninterrupted():
            if out.exists():
                out.rename(work / "old")
            (work / "new").rename(out)
    finally:
        shutil.rmtree(work, ignore_errors=True)
        signal.signal(signal.SIGTERM, before)
    print(f"saved {models.weight_bytes(model) / 1e9:.2f} GB of weights to {arguments.out}")
