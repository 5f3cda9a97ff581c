"""Qwen3.5's mixtures of experts."""

from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion
from ..settings import Only
from . import qwen3_5
from .qwen2_moe import with_shared_expert

SETTINGS = qwen3_5.SETTINGS | {
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": int,
    "num_experts_per_tok": int,
}
EXPERTS = (groups.experts("num_experts", "moe_intermediate_size"), groups.shared_expert)
FAMILY = Family(
    "qwen3_5_moe_text",
    SETTINGS | {"norm_topk_prob": Only(True), "decoder_sparse_step": Only(1)},
    lambda p: qwen3_5.hybrid(p, lambda p, name, _: with_shared_expert(p, name)),
    Conversion(
        "qwen35moe",
        (*EXPERTS, *qwen3_5.GGUF_GROUPS),
        qwen3_5.undo,
        qwen3_5.GGUF_NAMES,
        keys=qwen3_5.GGUF_KEYS,
    ),
)
