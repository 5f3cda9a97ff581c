"""gpt-fast's models on numbakern's layers, and its Mixtral on the native decoder."""

from .converting import convert
from .forward import which_path

__all__ = ["convert", "which_path"]
