"""torch's shared library, whose stable C functions generated code calls."""

import ctypes
from contextlib import suppress
from pathlib import Path

import torch

from ._compat import extension_file


def _find() -> ctypes.CDLL:
    libraries = sorted(Path(torch.__file__).with_name("lib").glob("*torch_cpu.*"))
    # Some distributions keep torch's libraries elsewhere; then its extension leads to them.
    for path in (*libraries, *extension_file()):
        with suppress(OSError):
            if hasattr(library := ctypes.CDLL(str(path)), "torch_parallel_for"):
                return library
    raise ImportError(f"numbakern needs torch 2.10 or later, but found {torch.__version__}")


TORCH = _find()
