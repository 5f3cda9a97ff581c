"""Folders of safetensors files that others have quantised, read where they lie."""

from ..transformers import versions  # noqa: F401 (checks transformers, before it is imported)
from .checkpoint import Checkpoint, read
from .files import mapped
from .schemes import recognises

__all__ = ["Checkpoint", "mapped", "read", "recognises"]
