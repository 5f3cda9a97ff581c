"""Quantise a Hugging Face model to int8, and save it with its tokenizer."""

import argparse
from pathlib import Path

from . import destination, models, staging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an int8 model that this saved in OUT"
    )


def run(arguments: argparse.Namespace) -> None:
    source, out = Path(arguments.model), arguments.out.resolve()
    staging.sweep(out.parent, source)
    destination.check(out, source, arguments.overwrite)
    config, tokenizer = models.config(arguments.model), models.tokenizer(arguments.model)
    with staging.beside(out) as new:
        model = models.load(arguments, config)
        try:
            model.save_pretrained(new)
            if tokenizer is not None:
                tokenizer.save_pretrained(new)
            destination.write_manifest(new)
        except Exception as error:  # safetensors and tokenizers have their own for a full disk
            raise OSError(f"cannot write {arguments.out}: {error}") from error
        destination.check(out, source, arguments.overwrite)
        staging.publish(new, out)
    print(f"saved {models.weight_bytes(model) / 1e9:.2f} GB of weights to {arguments.out}")
