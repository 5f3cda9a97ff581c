"""What the native path needs of transformers, and transformers does not promise to keep.

A missing name raises AttributeError, and the model then goes through transformers' own modules.
"""

import inspect
from functools import cache
from importlib import import_module
from typing import Any

_AUTHORS = ("transformers", "kernels")  # the second is its hub of kernels, which wraps `forward`


def attention_implementation(config: Any) -> str:
    return config._attn_implementation or "eager"


def modeling_module(config: Any) -> Any:
    return import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")


def has_own_forward(kind: Any) -> bool:
    """Whether `forward`, and all that wraps it, is transformers' code."""
    function = kind.forward
    while getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] in _AUTHORS:
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


@cache
def cache_name(kind: Any) -> str:
    """What a model's `forward` and its output call the cache. It has been renamed."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"
