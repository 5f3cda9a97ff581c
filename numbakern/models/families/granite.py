"""IBM's Granite: Llama with gains on the embedding, the scores, the blocks and the logits."""

from collections.abc import Callable

from ...decoder import Block, Description
from ...decoder.description import Body
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion, paired_rotary
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import COMMON

SETTINGS = COMMON | {
    "intermediate_size": int,
    "attention_bias": False,
    "attention_multiplier": 1.0,
    "embedding_multiplier": 1.0,
    "residual_multiplier": 1.0,
    "logits_scaling": 1.0,
}


def with_gains(p: Parts, mlp: Callable[[str], Body]) -> Description:
    def layer(p: Parts, name: str, _: int) -> list[Block]:
        scale = p.s.attention_multiplier
        attention = p.attention(f"{name}.self_attn", p.s.attention_bias, scale=scale)
        return p.layer(name, attention, mlp(name), p.s.residual_multiplier)

    return p.model(
        layer, embedding_gain=p.s.embedding_multiplier, logit_gain=1 / p.s.logits_scaling
    )


def describe(p: Parts) -> Description:
    return with_gains(
        p, lambda name: p.feed_forward(f"{name}.mlp", p.s.intermediate_size, p.s.mlp_bias)
    )


def multipliers(keys: Metadata, _: groups.Tensors, known: groups.Fields) -> groups.Fields:
    # Granite's files say with this key whether there are rotary embeddings at all.
    if not keys.flag("rope.scaling.finetuned", True):
        raise keys.refusal("rope.scaling.finetuned")
    return {
        "attention_multiplier": keys.positive("attention.scale", known["head_dim"] ** -0.5),
        "embedding_multiplier": keys.positive("embedding_scale", 1.0),
        "residual_multiplier": keys.positive("residual_scale", 1.0),
        "logits_scaling": keys.positive("logit_scale", 1.0),
    }


FAMILY = Family(
    "granite",
    SETTINGS | {"mlp_bias": False},
    describe,
    Conversion(
        "granite",
        (groups.dense, multipliers, groups.attention_bias, groups.mlp_bias),
        paired_rotary,
    ),
)
