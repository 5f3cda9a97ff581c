"""LFM2's mixtures of experts, which follow a few dense layers."""

from ...decoder import Description, Routing
from ...decoder.description import Body
from ..family import Family
from ..gguf import groups
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import sigmoid_keys
from ..gguf.metadata import Metadata
from ..parts import Parts
from . import lfm2


def describe(p: Parts) -> Description:
    def mlp(name: str, number: int) -> Body:
        if number < p.s.num_dense_layers:
            return lfm2.dense(p, name, p.s.intermediate_size)
        count = p.s.num_experts
        bias = p.tensors.floats(f"{name}.expert_bias", (count,)) if p.s.use_expert_bias else None
        routing = Routing(is_sigmoid=True, bias=bias, eps=1e-6, gain=p.s.routed_scaling_factor)
        return p.mixture(name, count, p.s.moe_intermediate_size)._replace(routing=routing)

    return lfm2.hybrid(p, mlp)


def _mixture(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    return {
        "num_dense_layers": keys.count("leading_dense_block_count", 0, least=0),
        "use_expert_bias": any(name.endswith("exp_probs_b.bias") for name in tensors),
    }


_EXPERTS = groups.experts("num_experts", "moe_intermediate_size", True)
FAMILY = Family(
    "lfm2_moe",
    lfm2.SETTINGS
    | {
        "intermediate_size": 7168,
        "moe_intermediate_size": 1792,
        "num_dense_layers": 2,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
        "norm_topk_prob": True,
    },
    describe,
    lfm2.GGUF._replace(
        architecture="lfm2moe",
        settings=(groups.dense, _EXPERTS, groups.sigmoid_routing, _mixture),
        keys=(*lfm2.GGUF.keys, sigmoid_keys),
    ),
)
