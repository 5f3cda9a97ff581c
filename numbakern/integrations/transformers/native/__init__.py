"""The native decoder inside a transformers model, for each call that it can take faithfully."""

from . import generating  # noqa: F401 (it extends transformers)
from .forward import description_of, install, which_path

__all__ = ["description_of", "install", "which_path"]
