"""What the native path needs of transformers, and transformers does not promise to keep.

A missing name raises AttributeError, and the model then goes through transformers' own modules.
"""

import inspect
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from typing import Any

from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ....runtime._compat import MODULES, forward_hooks
from ...native.watch import Entry
from ...subclassing import own_class

# "kernels" is transformers' own hub.
_AUTHORS = ("transformers", "kernels", "accelerate", "torch", "peft", "numbakern")
_DECLARERS = ("typing", "dataclasses")  # whose functions run only on import
_REGISTRIES = (ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS)
_STEPS = (  # of transformers' loop over tokens, which a model may override
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
    "_prefill",
)
_LOOP_SETTINGS = {"do_sample", "return_dict_in_generate", "is_assistant", "compile_config"}
_LOOP_SETTINGS |= {"output_attentions", "output_hidden_states", "output_scores", "output_logits"}
_LOOP_SETTINGS |= {"max_length"}


def attention_implementation(config: Any) -> str:
    return config._attn_implementation or "eager"


def modeling_module(config: Any) -> Any:
    return import_module(causal_class(config).__module__)


def causal_class(config: Any) -> Any:
    return AutoModelForCausalLM._model_mapping[type(config)]


def children(module: Any) -> dict[str, Any]:
    """Also those that occur twice."""
    return {name: child for name, child in vars(module)[MODULES].items() if child is not None}


def _author(thing: Any) -> str:
    module = (
        thing.__globals__.get("__name__", "")
        if hasattr(thing, "__globals__")
        else type(thing).__module__
    )
    return str(module).partition(".")[0]


def is_original(function: Any) -> bool:
    """Whether a function, and all that it wraps, comes from the libraries whose code we know."""
    while _author(function) in _AUTHORS or hasattr(function, "cache_info"):
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def has_its_own_forward(kind: type) -> bool:
    owner = inspect.unwrap(forward := kind.forward).__qualname__.removesuffix(".forward")  # type: ignore[attr-defined]
    return is_original(forward) and owner in (
        *(k.__name__ for k in kind.__mro__),
        "_forward_unimplemented",
    )


def functions_in_use(config: Any) -> Iterator[tuple[str, Any]]:
    """Those that a model's modules call by name: its file's, and the registered attention."""
    for name, value in vars(modeling_module(config)).items():
        if callable(value) and not isinstance(value, type) and _author(value) not in _DECLARERS:
            yield name, value if getattr(value, "__name__", name) == name else None
    name = attention_implementation(config)
    yield from ((f"{name} attention", table[name]) for table in _REGISTRIES if name in table)


def code_entries(config: Any) -> list[Entry]:
    """Where those lie."""
    tables = [d for table in _REGISTRIES for d in (table._local_mapping, table._global_mapping)]
    own, name = vars(modeling_module(config)), attention_implementation(config)
    return [*((own, key) for key in own), *((table, name) for table in tables)]


def has_users_hooks(module: Any) -> bool:
    """transformers leaves its own behind after a call for hidden states. They then do nothing."""
    homes = {getattr(hook, "__globals__", {}).get("__name__") for hook in forward_hooks(module)}
    return "forward" in vars(module) or bool(homes - {"transformers.utils.output_capturing"})


@cache
def cache_name(kind: Any) -> str:
    """What a model's `forward` and its output call the cache. It has been renamed."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"


def knows_loop(own: Any, keywords: tuple[str, ...]) -> bool:
    """Whether transformers' `_sample` takes just these, and reads no setting that is new to us."""
    read = vars(GenerationConfig()).keys() & inspect.unwrap(own).__code__.co_names
    return tuple(inspect.signature(own).parameters)[2:-1] == keywords and read <= _LOOP_SETTINGS


def generates_as_usual(model: Any) -> bool:
    kind = own_class(model)
    steps = [getattr(kind, name, None) for name in (*_STEPS, "__call__", "_sample", "forward")]
    return all(map(is_original, (*steps, type(model).forward))) and not (
        has_users_hooks(model)
        or model._compiled_call_impl
        or any(name in vars(model) or not is_original(getattr(model, name)) for name in _STEPS)
    )


def prefill(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    """The model's output for those of `ids` that the cache among `inputs` lacks."""
    return model._prefill(ids, config, inputs, is_first_iteration=not config.is_assistant)


def pad_token(config: Any) -> Tensor:
    return config._pad_token_tensor
