"""Gemma 4 with no towers. Its text model is Gemma 4's, with no experts and no inputs for layers."""

from ..settings import Only
from . import gemma4

FAMILY = gemma4.FAMILY._replace(
    model_type="gemma4_unified_text",
    settings={
        **gemma4.FAMILY.settings,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": Only(0),
        "enable_moe_block": Only(False),
    },
    gguf=None,
    filed_as=gemma4.FAMILY.model_type,
)
