"""Save a model with its tokenizer: a float one in int8, a quantised one in its own formats."""

import argparse
from pathlib import Path

from . import destination, models, staging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models.add_arguments(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a model that this saved in OUT"
    )


def run(arguments: argparse.Namespace) -> None:
    source, out = Path(arguments.model), arguments.out.resolve()
    staging.sweep(out.parent, source)
    destination.check(out, source, arguments.overwrite)
    models.config(arguments)  # its errors are clearer than the tokenizer's
    tokenizer = models.tokenizer(arguments)
    with staging.beside(out) as new:
        model = models.load(arguments)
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
