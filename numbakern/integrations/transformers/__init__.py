"""Hugging Face models in int8. Importing this registers the quantiser with transformers."""

from . import versions  # noqa: F401 (checks transformers, before anything imports from it)  # isort: skip
from .adapters import wrappers  # noqa: F401 (wraps PEFT)
from .config import Int8Config
from .native import which_path
from .quantizer import quantize_model
from .trainer import fuse_trainer

__all__ = ["Int8Config", "fuse_trainer", "quantize_model", "which_path"]
