"""One model behind transformers' own OpenAI-compatible server."""

from . import _compat  # noqa: F401 (first, since it says what to install)
from .loader import Served
from .server import serve

__all__ = ["Served", "serve"]
