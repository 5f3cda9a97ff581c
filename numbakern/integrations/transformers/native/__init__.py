"""The native decoder inside a transformers model, for each call that it can take faithfully."""

from .forward import install, which_path

__all__ = ["install", "which_path"]
