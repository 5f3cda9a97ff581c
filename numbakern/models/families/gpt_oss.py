"""gpt-oss: sinks, a window in every other layer, and experts with biases and a clamp."""

from functools import partial

from ...decoder import Block, Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, Conversion, Undo, untransposed
from ..gguf.keys import Keys, Shapes, usual_rotary_keys
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import COMMON, Settings
from ..tensors import Unsupported

_LAYOUT = {"has_bias": True, "is_transposed": True, "is_interleaved": True}
_ALPHA = 1.702  # which the activation has built in
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _layer(p: Parts, name: str, number: int) -> list[Block]:
    own, window = f"{name}.self_attn", p.window(number, number % 2 == 0)
    sinks = p.tensors.floats(f"{own}.sinks", (p.s.num_attention_heads,))
    attention = p.attention(own, p.s.attention_bias, window=window, sinks=sinks)
    sizes = p.s.num_local_experts, p.s.intermediate_size
    mixture = p.mixture(f"{name}.mlp", *sizes, router="router", **_LAYOUT)
    experts = mixture.experts._replace(activation="clamped_swiglu", limit=p.s.swiglu_limit)
    return p.layer(name, attention, mixture._replace(experts=experts))


def describe(p: Parts) -> Description:
    if p.s.swiglu_alpha != _ALPHA:
        raise Unsupported(f"swiglu_alpha is {p.s.swiglu_alpha}")
    p.s.rope_parameters = p.s.rope_parameters or _YARN
    return p.model(_layer)


def _window(keys: Metadata, *_: object) -> groups.Fields:
    return {"sliding_window": keys.count("attention.sliding_window")}


def _rotary_keys(s: Settings, shapes: Shapes) -> Keys:
    s.rope_parameters = s.rope_parameters or _YARN
    return usual_rotary_keys(s, shapes)


def _undo(name: str, s: groups.Fields) -> Undo:
    """transformers has the experts' gate and up rows in turn."""
    is_first = name.endswith("experts.gate_up_proj")
    return Undo(untransposed(1, s["intermediate_size"], 2) if is_first else None)


FAMILY = Family(
    "gpt_oss",
    COMMON
    | {
        "intermediate_size": int,
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_local_experts": int,
        "num_experts_per_tok": 4,
        "experts_per_token": None,  # which OpenAI's configs repeat it as
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": None,
        "swiglu_alpha": _ALPHA,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150_000.0,
    },
    describe,
    Conversion(
        "gpt-oss",
        (groups.experts("num_local_experts", "intermediate_size"), _window, groups.attention_bias),
        _undo,
        NAMES
        | {
            "post_attention_layernorm": "post_attention_norm",
            "self_attn.sinks": "attn_sinks.weight",
            "mlp.router": "ffn_gate_inp",
        },
        attention=partial(groups.attention, yarn_truncates=False),
        keys=(_rotary_keys,),
    ),
)
