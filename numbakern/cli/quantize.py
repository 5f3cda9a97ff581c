"""Save a model with its tokenizer: a float one in int8, a quantised one in its own formats."""

import argparse
from pathlib import Path

from ..models.options import Options
from . import destination, loading, staging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    loading.add_source(parser)
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to make")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a model that this saved in OUT"
    )


def run(arguments: argparse.Namespace) -> None:
    source, out = Path(arguments.model), arguments.out.resolve()
    staging.sweep(out.parent, source)
    destination.check(out, source, arguments.overwrite)
    options = Options.of(**loading.options(arguments))
    from ..integrations.transformers.pretrained import Pretrained

    found = Pretrained(arguments.model, arguments.file, options)
    tokenizer = found.tokenizer()
    with staging.beside(out) as new:
        model = found.model()
        try:
            model.save_pretrained(new)
            if tokenizer is not None:
                tokenizer.save_pretrained(new)
            destination.write_manifest(new)
        except Exception as error:  # safetensors and tokenizers have their own for a full disk
            raise OSError(f"cannot write {arguments.out}: {error}") from error
        destination.check(out, source, arguments.overwrite)
        staging.publish(new, out)
    print(f"saved {model.get_memory_footprint() / 1e9:.2f} GB of weights to {arguments.out}")
