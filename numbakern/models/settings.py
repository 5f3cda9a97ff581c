"""A model's settings, as config.json has them. One that its family does not know is refused."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

from .tensors import Unsupported

Settings = SimpleNamespace
MAX_SIZE = 1 << 24


class Only(NamedTuple):
    """A setting that transformers does not read, and that is true of its model at this value."""

    value: Any


# What a family knows is a dict of defaults. `int` stands for a size that must be given.
COMMON: dict[str, Any] = {
    "vocab_size": int,
    "hidden_size": int,
    "num_hidden_layers": int,
    "num_attention_heads": int,
    "num_key_value_heads": None,
    "head_dim": None,
    "intermediate_size": None,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "rope_parameters": None,
    "rope_scaling": None,  # these two are the older form of that
    "rope_theta": 10_000.0,
}
# These play no part in a forward pass for inference, or are read elsewhere.
_IDLE = """
    transformers_version architectures model_type id2label label2id problem_type initializer_range
    pad_token_id bos_token_id eos_token_id attention_dropout router_aux_loss_coef pretraining_tp
    router_jitter_noise chunk_size_feed_forward is_encoder_decoder initial_context_length
    is_llama_config rope_interleaved transformers.js_config unsloth_fixed unsloth_version
    auto_map tokenizer_class model_max_length use_cache return_dict dtype torch_dtype
    quantization_config compression_config cache_implementation ignore_keys_at_rope_validation
    num_nextn_predict_layers num_mtp_layers mtp mtp_layer_types mtp_num_hidden_layers
    mtp_use_dedicated_embeddings
"""
# These are fine while they are off.
SWITCHES = ("output_hidden_states", "output_attentions", "output_router_logits", "clip_qkv")
_COUNTS_OF_EXPERTS = ("num_experts", "num_local_experts")  # transformers takes either for the other


def without(settings: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}


def _fits(value: Any, default: Any) -> bool:
    if isinstance(default, Only):
        return value is default or value == default.value
    if default is int:
        return type(value) is int and 0 < value <= MAX_SIZE
    if default is None or value is None:
        return True
    kinds = (int, float) if type(default) in (int, float) else type(default)
    return isinstance(value, kinds)


def read_settings(given: Mapping[str, Any], known: Mapping[str, Any]) -> Settings:
    """Raises Unsupported for a setting that is new to us, or has a value of another kind."""
    values = dict(given)
    for name, other in (_COUNTS_OF_EXPERTS, _COUNTS_OF_EXPERTS[::-1]):
        if name in known and other in values and values.get(name, values[other]) == values[other]:
            values[name] = values.pop(other)
    for name in sorted(values.keys() - known.keys() - set(_IDLE.split())):
        if name in SWITCHES and values[name] is not None and values[name] is not False:
            raise Unsupported(f"{name} is set")
        if name not in SWITCHES and not name.startswith("_"):
            raise Unsupported(f"the decoder does not know the setting {name}")
    settings = Settings(**{name: values.get(name, default) for name, default in known.items()})
    for name, value in vars(settings).items():
        if not _fits(value, known[name]):
            raise Unsupported(f"the setting {name} is {values.get(name, 'missing')!r}")
        if isinstance(known[name], Only):
            setattr(settings, name, known[name].value)
    settings.num_key_value_heads = settings.num_key_value_heads or settings.num_attention_heads
    settings.head_dim = settings.head_dim or settings.hidden_size // settings.num_attention_heads
    kinds = getattr(settings, "layer_types", None)
    if kinds is not None and (type(kinds) is not list or len(kinds) != settings.num_hidden_layers):
        raise Unsupported("layer_types does not list each layer")
    for name in ("num_key_value_heads", "head_dim"):
        if not _fits(getattr(settings, name), int):
            raise Unsupported(f"the setting {name} is {values.get(name)!r}")
    return settings
