"""SmolLM3: Llama, with no rotary positions in every fourth layer."""

import torch

from ...decoder import Block, Rotary
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion, paired_rotary
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes, usual_rotary_keys
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import Settings
from . import llama


def _layer(p: Parts, name: str, number: int) -> list[Block]:
    given = p.s.no_rope_layers  # which has 1 for a layer that does have them
    turns = given[number] if given else (number + 1) % p.s.no_rope_layer_interval
    attention = p.attention(
        f"{name}.self_attn",
        p.s.attention_bias,
        window=p.window(number, bool(p.s.use_sliding_window and not turns)),
        rotary=None if turns else Rotary(torch.empty(0, device="cpu")),
    )
    mlp = p.feed_forward(f"{name}.mlp", p.s.intermediate_size, p.s.mlp_bias)
    return p.layer(name, attention, mlp)


def _pattern(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    if (key := "attention.rope_pattern") not in keys:
        return {}
    return {"no_rope_layers": [*map(int, keys.array(key, bool, known["num_hidden_layers"]))]}


def _pattern_keys(s: Settings, shapes: Shapes) -> Keys:
    usual = [(n + 1) % s.no_rope_layer_interval for n in range(s.num_hidden_layers)]
    return {"attention.rope_pattern": [*map(bool, (s.no_rope_layers or usual)[: len(usual)])]}


FAMILY = Family(
    "smollm3",
    {
        **llama.FAMILY.settings,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "layer_types": None,
        "max_window_layers": None,  # which transformers does not read
    },
    lambda p: p.model(_layer),
    Conversion(
        "smollm3",
        (groups.dense, groups.attention_bias, groups.mlp_bias, _pattern),
        paired_rotary,
        keys=(usual_rotary_keys, _pattern_keys),
    ),
)
