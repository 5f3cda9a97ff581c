"""Gemma 3: norms after the blocks too, and a window in five layers of six, with its own rotary."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...decoder import Block, Description, Normed, Rotary
from ...decoder.description import Body
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, Conversion, offset_norms
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes, rotary_keys
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import COMMON, Only, Settings, without
from ..tensors import Unsupported

SLIDING, FULL = "sliding_attention", "full_attention"
SETTINGS = without(COMMON, "hidden_act") | {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "attention_bias": False,
    "sliding_window": 4096,
    "layer_types": None,
    "final_logit_softcapping": None,
}


def kinds_of(s: Settings, period: int = 6) -> list[str]:
    usual = [SLIDING if (n + 1) % period else FULL for n in range(s.num_hidden_layers)]
    if odd := {*(s.layer_types or ())} - {SLIDING, FULL}:
        raise Unsupported(f"a layer has {min(odd)}")
    return s.layer_types or usual


def between_norms(p: Parts, name: str, attention: Body, mlp: Body) -> list[Block]:
    after = p.norm(f"{name}.post_attention_layernorm"), p.norm(f"{name}.post_feedforward_layernorm")
    return [
        Block(p.norm(f"{name}.input_layernorm"), Normed(attention, after[0])),
        Block(p.norm(f"{name}.pre_feedforward_layernorm"), Normed(mlp, after[1])),
    ]


def rotaries(
    p: Parts, parameters: Mapping[str, Any], widths: Mapping[str, int]
) -> dict[str, Rotary]:
    """For each kind of layer in `widths`."""
    return {kind: p.rotary(parameters[kind], widths[kind], f"{kind}_inv_freq") for kind in widths}


def model(
    p: Parts, layer: Callable[[Parts, str, int], Sequence[Block]], turning: Rotary
) -> Description:
    gain = p.scalar("model.embed_tokens.embed_scale", p.dim**0.5)
    return p.model(layer, turning, embedding_gain=gain, logit_cap=p.s.final_logit_softcapping)


def _rotary_parameters(s: Settings) -> dict[str, Any]:
    if (given := s.rope_parameters or {}).keys() - {SLIDING, FULL}:
        raise Unsupported("rope_parameters is not by the kind of layer")
    parameters = {
        kind: {"rope_type": "default", "rope_theta": theta} | (given.get(kind) or {})
        for kind, theta in ((SLIDING, s.rope_local_base_freq), (FULL, s.rope_theta))
    }
    if scaling := s.rope_scaling:
        parameters[FULL] |= {"rope_type": scaling.get("type")} | scaling
    return parameters


def describe(p: Parts) -> Description:
    p.norm_offset, p.s.hidden_act = 1.0, p.s.hidden_activation
    kinds = kinds_of(p.s, p.s.sliding_window_pattern)
    turnings = rotaries(p, _rotary_parameters(p.s), dict.fromkeys(kinds, p.s.head_dim))

    def layer(p: Parts, name: str, number: int) -> list[Block]:
        attention = p.attention(
            f"{name}.self_attn",
            p.s.attention_bias,
            scale=p.s.query_pre_attn_scalar**-0.5,
            window=p.s.sliding_window if kinds[number] == SLIDING else None,
            rotary=turnings[kinds[number]],
            **p.head_norms(f"{name}.self_attn"),
        )
        return between_norms(
            p, name, attention, p.feed_forward(f"{name}.mlp", p.s.intermediate_size)
        )

    return model(p, layer, turnings[kinds[0]])


def windows(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    layers, key = known["num_hidden_layers"], "attention.sliding_window_pattern"
    window = keys.count("attention.sliding_window", 0, least=0)
    if isinstance(keys.get(key, None), list):
        slides = keys.array(key, bool, layers)
    else:
        slides = [(n + 1) % keys.count(key, 6) != 0 for n in range(layers)]
    local = {"rope_type": "default", "rope_theta": keys.positive("rope.freq_base_swa", 10_000.0)}
    cap = keys.get("final_logit_softcapping", 0) and keys.positive("final_logit_softcapping")
    return {
        "layer_types": [SLIDING if flag and window else FULL for flag in slides],
        "sliding_window": window or known["max_position_embeddings"],
        "rope_parameters": {SLIDING: local, FULL: known["rope_parameters"]},
        "final_logit_softcapping": cap or None,
    }


def _scale(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    """No key holds it. llama.cpp tells the one model that differs, 27B, by its layers."""
    is_27b, narrow = (
        known["num_hidden_layers"] == 62,
        known["hidden_size"] // known["num_attention_heads"],
    )
    return {"query_pre_attn_scalar": narrow if is_27b else known["head_dim"]}


def window_keys(kinds: list[str], parameters: Mapping[str, Any]) -> Keys:
    return {
        "attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
        "rope.freq_base_swa": float(parameters[SLIDING]["rope_theta"]),
    }


def _keys(s: Settings, shapes: Shapes) -> Keys:
    parameters, kinds = _rotary_parameters(s), kinds_of(s, s.sliding_window_pattern)
    keys = rotary_keys(parameters[FULL], s.head_dim, s.max_position_embeddings)
    return keys | window_keys(kinds, parameters)


GGUF_NAMES = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
FAMILY = Family(
    "gemma3_text",
    SETTINGS
    | {
        "query_pre_attn_scalar": 256,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 10_000.0,
        "attn_logit_softcapping": Only(None),
        "use_bidirectional_attention": Only(False),
    },
    describe,
    Conversion("gemma3", (groups.dense, windows, _scale), offset_norms, GGUF_NAMES, keys=(_keys,)),
)
