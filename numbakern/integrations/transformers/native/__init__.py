"""The native decoder inside a transformers model, for each call that it can take faithfully."""

from typing import Any

from ....models.families import FAMILIES
from ...native import replace_forward
from ...subclassing import extend
from .forward import _find_path, _forward, description_of, which_path
from .generating import with_short_loop

__all__ = ["description_of", "install", "which_path"]


def install(model: Any) -> None:
    """Let a quantised model of a known family use the native decoder."""
    if type(model).__name__.endswith("ForCausalLM") and model.config.model_type in FAMILIES:
        replace_forward(model, _forward, _find_path)
        extend(model, with_short_loop)
