"""The native decoder inside a transformers model, for each call that it can take faithfully."""

from .forward import description_of, install, which_path

__all__ = ["description_of", "install", "which_path"]
