"""Write a GGUF file: of a model, with an adapter merged into it, or of the adapter alone."""

import argparse
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from ..export.types import FLOATS, TYPES
from ..finetuning.rows import read_rows
from ..models.checkpoint import GGUFFile, require
from . import notices, staging

if TYPE_CHECKING:
    from ..export.source import Source
    from ..finetuning.examples import Example

# Of what the adapter does to the model's predictions. A file that errs by more gets a warning.
_TOLERATED_SHARE = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a GGUF file, a folder, or a name on the hub"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the file to make, such as my.gguf")
    parser.add_argument("--file", metavar="NAME", help="which GGUF file, if MODEL has several")
    parser.add_argument("--adapter", help="PEFT's folder or hub name, or llama.cpp's file")
    parser.add_argument(
        "--adapter-only", action="store_true", help="write llama.cpp's adapter file instead"
    )
    parser.add_argument(
        "--type",
        choices=TYPES,
        type=str.upper,
        help="of a folder's matrices, and of those that the adapter changes; default: one that "
        "keeps their values",
    )
    check = parser.add_mutually_exclusive_group()
    check.add_argument("--data", metavar="FILE", help="rows, as for finetune, to compare OUT on")
    check.add_argument("--no-compare", action="store_true", help="do not run MODEL and OUT")
    parser.add_argument("--overwrite", action="store_true", help="replace a file that this wrote")


def _check_out(arguments: argparse.Namespace, out: Path, source: Path) -> None:
    from ..export.writing import is_ours

    if not os.path.lexists(out):
        return
    inputs = [source, Path(arguments.adapter or source).expanduser()]
    if out.exists() and any(path.exists() and path.samefile(out) for path in inputs):
        raise ValueError(f"{out} is the model or the adapter itself; choose another OUT")
    if out.is_symlink() or not is_ours(out):
        raise FileExistsError(f"{out} exists, and export did not write it; choose another OUT")
    if not arguments.overwrite:
        raise FileExistsError(f"{out} exists; choose another OUT, or pass --overwrite")


def _check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.adapter_only:
        return
    if not arguments.adapter:
        raise ValueError("--adapter-only needs an adapter; pass one as --adapter")
    if arguments.type not in (None, *FLOATS):
        raise ValueError(f"--type is {arguments.type}; for an adapter, use F32, F16 or BF16")
    if arguments.data:
        raise ValueError("--adapter-only merges nothing, so there is nothing to compare on --data")


def _compare(source: "Source", written: Path, examples: "list[Example]", text: str) -> None:
    from ..export.comparing import compare, exact_decoder, targets

    adapter = source.adapter()
    runs = {
        **({"the model with the adapter": (source.checkpoint, adapter)} if adapter else {}),
        "the model": (source.checkpoint, None),
        "the new file": (GGUFFile(written), None),
    }
    scores = compare((exact_decoder(*run) for run in runs.values()), examples)
    print(f"{f'on {len(targets(examples))} tokens of {text}':<40} {'loss':>8} {'divergence':>11}")
    for name, (loss, divergence) in zip(runs, scores, strict=True):
        print(f"  {name:<38} {loss:8.4f} {divergence:11.5f}")
    if adapter and scores[2].divergence > _TOLERATED_SHARE * scores[1].divergence:
        warnings.warn(
            "on this text, rounding changes the predictions by more than a quarter as much as the "
            "adapter does; compare on --data, and if it stays so, pass a finer --type or "
            "--adapter-only",
            stacklevel=1,
        )


def run(arguments: argparse.Namespace) -> None:
    require("gguf", "tokenizers")
    from ..export import comparing, writing
    from ..export.source import Source

    _check_flags(arguments)
    out = arguments.out.expanduser()
    is_compared = not (arguments.no_compare or arguments.adapter_only)
    _check_out(arguments, out, Path(arguments.model).expanduser())
    rows = None if arguments.data is None else read_rows(arguments.data)
    with notices.plainly():
        # What loading says of a file's draft layers and types is not true of the copy.
        warnings.filterwarnings("ignore", ".*(only drafts tokens|cannot be read in place)")
        source = Source(arguments.model, arguments.file, arguments.adapter)
        _check_out(arguments, out, source.checkpoint.path)
        make = source.adapter_only if arguments.adapter_only else source.merged
        contents = make(arguments.type)
        examples = comparing.sample(source.checkpoint, rows) if is_compared else []
        staging.sweep(out.parent, source.checkpoint.path)
        with staging.beside(out) as folder:
            folder.mkdir()
            try:
                writing.write(new := folder / out.name, contents)
            except OSError as error:
                raise OSError(
                    f"cannot write {out}: {error}; check that the disk has room"
                ) from error
            if examples:
                _compare(source, new, examples, arguments.data or "Python's manual")
            _check_out(arguments, out, source.checkpoint.path)
            new.replace(out)
    sizes = contents.bytes_by_type().most_common()
    print(f"wrote {arguments.out}:", ", ".join(f"{n / 1e6:,.1f} MB of {kind}" for kind, n in sizes))
