"""The `numbakern` command. It exits with 1 after an error, 2 for bad usage, 130 on Ctrl-C."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from .. import __version__
from . import bench, chat, export, finetune, generate, info, quantize, serve, warmup


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="numbakern", description="Fast CPU kernels for PyTorch.")
    parser.add_argument("--version", action="version", version=f"numbakern {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (quantize, generate, chat, serve, finetune, export, info, bench, warmup):
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.set_defaults(run=command.run)
        command.add_arguments(subparser)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes more than a code page holds
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        print("\nnumbakern: interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("NUMBAKERN_TRACEBACK"):
            raise
        is_plain = isinstance(error, (OSError, ValueError, RuntimeError, ImportError))
        message = str(error) if is_plain else f"{type(error).__name__}: {error}"
        print("numbakern:", *map(str.strip, filter(None, message.splitlines())), file=sys.stderr)
        return 1
    return 0
