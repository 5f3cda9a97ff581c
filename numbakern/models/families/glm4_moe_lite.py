"""GLM-4.7-Flash: DeepSeek V3's blocks. Its GGUF files are that family's too."""

from ...decoder import Description
from ..family import Family
from ..parts import Parts
from . import deepseek_v3


def describe(p: Parts) -> Description:
    kinds = p.s.mlp_layer_types or ["dense", *["sparse"] * p.s.num_hidden_layers]
    return deepseek_v3.latent_model(p, lambda number: kinds[number] == "sparse")


FAMILY = Family(
    "glm4_moe_lite",
    deepseek_v3.SETTINGS
    | {
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "routed_scaling_factor": 1.8,
        "max_position_embeddings": 202_752,
        "mlp_layer_types": None,
    },
    describe,
    filed_as=deepseek_v3.FAMILY.model_type,
)
