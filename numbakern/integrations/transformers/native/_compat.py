"""What the native path needs of transformers, and transformers does not promise to keep.

A missing name raises AttributeError, and the model then goes through transformers' own modules.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, wraps
from importlib import import_module
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling
from transformers import GenerationConfig, GenerationMixin
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ....runtime._compat import forward_hooks

_AUTHORS = ("transformers", "kernels", "torch", "peft", "numbakern")  # kernels is their own hub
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
    return import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")


def _author(thing: Any) -> str:
    module = (
        thing.__globals__.get("__name__", "")
        if hasattr(thing, "__globals__")
        else type(thing).__module__
    )
    return str(module).partition(".")[0]


def is_original(function: Any) -> bool:
    """Whether a function, and all that it wraps, comes from the libraries whose code we know."""
    while _author(function) in _AUTHORS:
        if not hasattr(function, "__wrapped__"):
            return True
        function = function.__wrapped__
    return False


def functions_in_use(config: Any) -> Iterator[tuple[str, Any]]:
    """Those that a model's modules call by name: its file's, and the registered attention."""
    for name, value in vars(modeling_module(config)).items():
        if callable(value) and not isinstance(value, type) and _author(value) != "typing":
            yield name, value
    name = attention_implementation(config)
    yield from ((f"{name} attention", table[name]) for table in _REGISTRIES if name in table)


def code_tables(config: Any) -> list[dict[str, Any]]:
    """The dicts in which those lie."""
    registered = [d for table in _REGISTRIES for d in (table._local_mapping, table._global_mapping)]
    return [vars(modeling_module(config)), *registered]


def has_users_hooks(module: Any) -> bool:
    """transformers leaves its own behind after a call for hidden states. They then do nothing."""
    homes = {getattr(hook, "__globals__", {}).get("__name__") for hook in forward_hooks(module)}
    return "forward" in vars(module) or bool(homes - {"transformers.utils.output_capturing"})


@cache
def cache_name(kind: Any) -> str:
    """What a model's `forward` and its output call the cache. It has been renamed."""
    return "cache" if "cache" in inspect.signature(kind.forward).parameters else "past_key_values"


def around_sampling(loop: Callable[..., Any], keywords: tuple[str, ...]) -> None:
    """Have greedy search and sampling call `loop(own, model, ids, **given)`.

    transformers keeps its own if that takes other `keywords`, or reads a setting that is new to us.
    """
    own = getattr(GenerationMixin, "_sample", None)
    if not (own and is_original(own) and all(hasattr(GenerationMixin, name) for name in _STEPS)):
        return
    read = vars(GenerationConfig()).keys() & inspect.unwrap(own).__code__.co_names
    if tuple(inspect.signature(own).parameters)[2:-1] != keywords or read - _LOOP_SETTINGS:
        return

    @wraps(own)
    def sample(model: Any, *args: Any, **given: Any) -> Any:
        is_usual = len(args) == 1 and not is_compiling()
        return loop(own, model, *args, **given) if is_usual else own(model, *args, **given)

    GenerationMixin._sample = sample


def generates_as_usual(model: Any) -> bool:
    steps = [getattr(model, name) for name in (*_STEPS, "__call__")]
    return all(map(is_original, steps)) and not (
        has_users_hooks(model)
        or model._compiled_call_impl
        or any(name in vars(model) for name in _STEPS)
    )


def prefill(model: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> Any:
    """The model's output for those of `ids` that the cache among `inputs` lacks."""
    return model._prefill(ids, config, inputs, is_first_iteration=not config.is_assistant)


def pad_token(config: Any) -> Tensor:
    return config._pad_token_tensor
