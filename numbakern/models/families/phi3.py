"""Phi-3 and Phi-4: Llama with fused projections, and frequencies that switch with the length."""

from typing import Any

import torch

from ...decoder import Attention, Block, Description, FeedForward
from .. import rotary
from ..cuts import cuts
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, Conversion
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes, rotary_keys
from ..gguf.metadata import Metadata
from ..gguf.rotary import DIVISORS, read_divisors
from ..parts import Parts
from ..settings import COMMON, Only, Settings

_FACTORS = {f"{length}_factor": f"rope_factors_{length}.weight" for length in ("short", "long")}


def _layer(p: Parts, name: str, _: int) -> list[Block]:
    width, inner = p.s.head_dim, p.s.intermediate_size
    queries, keys = p.s.num_attention_heads * width, p.s.num_key_value_heads * width
    query, key, value = p.fused(f"{name}.self_attn.qkv_proj", cuts(queries, keys, keys))
    out = p.linear(f"{name}.self_attn.o_proj", p.dim, queries)
    attention = Attention(query, key, value, out, window=p.s.sliding_window, head_width=width)
    gate, up = p.fused(f"{name}.mlp.gate_up_proj", cuts(inner, inner))
    down = p.linear(f"{name}.mlp.down_proj", p.dim, inner)
    return p.layer(name, attention, FeedForward(gate, up, down, p.activation))


def _scaling(s: Settings) -> dict[str, Any]:
    scaling = rotary.parameters_of(s)
    if scaling["rope_type"] in ("su", "yarn", "longrope"):  # which all mean the last
        context = s.original_max_position_embeddings
        scaling |= {"rope_type": "longrope", "original_max_position_embeddings": context}
    return scaling


def describe(p: Parts) -> Description:
    return p.model(_layer, p.rotary(_scaling(p.s)))


def _longrope(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    longest, width = known["max_position_embeddings"], keys.count("rope.dimension_count")
    context = keys.count("rope.scaling.original_context_length", longest, most=2**32)
    fields = {"original_max_position_embeddings": context}
    if not tensors.keys() & _FACTORS.values():
        return fields
    scaling: Fields = {
        key: read_divisors(keys, tensors, name, width).tolist() for key, name in _FACTORS.items()
    }
    gain = keys.positive("rope.scaling.attn_factor", 1.0)
    scaling |= fields | {
        "rope_type": "longrope",
        "factor": longest / context,
        "attention_factor": gain,
    }
    return fields | {"rope_parameters": known["rope_parameters"] | scaling}


def _keys(s: Settings, shapes: Shapes) -> Keys:
    keys = rotary_keys(scaling := _scaling(s), s.head_dim, s.max_position_embeddings)
    keys["rope.scaling.original_context_length"] = s.original_max_position_embeddings
    if scaling["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = float(rotary.rotary(scaling, s.head_dim, s).gain)
        keys |= {name: torch.tensor(scaling[key]).float() for key, name in _FACTORS.items()}
    return keys


FAMILY = Family(
    "phi3",
    COMMON
    | {
        "intermediate_size": int,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "partial_rotary_factor": 1.0,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop")),  # of training
        **dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), Only(False)),
        **dict.fromkeys(("full_attn_mod", "interpolate_factor"), Only(1)),
    },
    describe,
    Conversion(
        "phi3",
        (groups.dense, groups.window, groups.partial_rotary, _longrope),
        names=NAMES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        rotary_tensors=(DIVISORS, *_FACTORS.values()),
        keys=(_keys,),
    ),
)
