"""Granite's mixtures of experts."""

from ...decoder import Description
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, Conversion, paired_rotary
from ..parts import Parts
from . import granite


def describe(p: Parts) -> Description:
    sizes = p.s.num_local_experts, p.s.intermediate_size
    return granite.with_gains(
        p, lambda name: p.mixture(f"{name}.block_sparse_moe", *sizes, router="router")
    )


FAMILY = Family(
    "granitemoe",
    granite.SETTINGS | {"num_local_experts": int, "num_experts_per_tok": 2},
    describe,
    Conversion(
        "granitemoe",
        (
            groups.experts("num_local_experts", "intermediate_size"),
            granite.multipliers,
            groups.attention_bias,
        ),
        paired_rotary,
        NAMES | {"block_sparse_moe.router": "ffn_gate_inp"},
    ),
    renames={
        ".input_linear.weight": ".experts.gate_up_proj",
        ".output_linear.weight": ".experts.down_proj",
        ".router.layer.": ".router.",
    },
)
