"""GGUF files as descriptions of transformers models: config, tokenizer, and where weights lie."""

from importlib.util import find_spec

from ..transformers import versions  # noqa: F401 (checks transformers, before it is imported)

if find_spec("gguf") is None:
    raise ImportError("reading GGUF files needs the gguf package; run: pip install gguf")

from .checkpoint import Checkpoint, empty_model, read
from .errors import GGUFError
from .model import read_model
from .reference import reference_model
from .stored import Experts, Matrix, Stack
from .tokenizer import read_tokenizer

__all__ = [
    "Checkpoint",
    "Experts",
    "GGUFError",
    "Matrix",
    "Stack",
    "empty_model",
    "read",
    "read_model",
    "read_tokenizer",
    "reference_model",
]
