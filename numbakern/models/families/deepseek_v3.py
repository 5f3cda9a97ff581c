"""DeepSeek V3 and R1, and Kimi K2: latent attention, and experts that are chosen by groups."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ...decoder import Block, ByHead, Description, LatentAttention
from ...quantized.tensor import QuantizedWeight
from .. import rotary
from ..cuts import Cut, cuts
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion, Piece, Undo
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes, rotary_keys
from ..gguf.metadata import Metadata
from ..gguf.rotary import read_rotary
from ..parts import Parts
from ..settings import Only, Settings
from . import glm4_moe

_EPS = 1e-6  # of the two inner norms, whatever the config says
SETTINGS = glm4_moe.SETTINGS | {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "qk_head_dim": None,  # the sum of two of those
    "rope_interleave": True,
    "partial_rotary_factor": Only(1),
}


def _keys_and_values(s: Mapping[str, Any]) -> list[Cut]:
    return cuts(s["qk_nope_head_dim"], s["v_head_dim"], repeats=s["num_attention_heads"])


def _by_head(p: Parts, name: str) -> list[ByHead]:
    """Views, unless it has an adapter, or scales that span the rows of keys and of values."""
    heads, keys, values = p.s.num_attention_heads, p.s.qk_nope_head_dim, p.s.v_head_dim
    term = p.tensors.term(name, shape := (heads * (keys + values), p.s.kv_lora_rank))
    if not term and (pieces := p.tensors.pieces(f"{name}.weight", shape)):
        return [*map(ByHead, pieces)]
    weight, halves = p.tensors.matrix(f"{name}.weight", shape), (slice(keys), slice(keys, None))
    stacks: list[Tensor]
    if isinstance(weight, QuantizedWeight) and not (
        term or keys % weight.granule[0] or values % weight.granule[0]
    ):
        stacks = [*map(weight.mapped(lambda part: part.unflatten(0, (heads, -1))).cut, halves)]
    else:
        if term or isinstance(weight, QuantizedWeight):
            weight = weight.float() + (term.b.T @ term.a if term else 0)
        stacks = [weight.unflatten(0, (heads, -1))[:, half] for half in halves]
    return [ByHead(stacks[0], is_transposed=True), ByHead(stacks[1])]


def _attention(p: Parts, name: str) -> LatentAttention:
    heads, rest, turned = p.s.num_attention_heads, p.s.qk_nope_head_dim, p.s.qk_rope_head_dim
    latent, rank, has_bias = p.s.kv_lora_rank, p.s.q_lora_rank, p.s.attention_bias

    def in_halves(start: int) -> Cut:
        """A rotary part's rows, as transformers turns and keeps them."""
        rows = range(start, start + turned)
        return (rows[::2], rows[1::2]) if p.s.rope_interleave else (rows,)

    narrowing = None
    if rank:
        first = p.linear(f"{name}.q_a_proj", rank, p.dim, has_bias)
        narrowing = first, p.norm(f"{name}.q_a_layernorm", rank, eps=_EPS)
    query = p.linear(f"{name}.q{'_b' * bool(rank)}_proj", heads * (rest + turned), rank or p.dim)
    rows = [(*in_halves(own.stop), own) for own in cuts(rest, turned, repeats=heads)[0]]
    key = p.linear(f"{name}.kv_a_proj_with_mqa", latent + turned, p.dim, has_bias)
    scaling, (to_latent, from_latent) = rotary.parameters_of(p.s), _by_head(p, f"{name}.kv_b_proj")
    strength = scaling["rope_type"] != "default" and scaling.get("mscale_all_dim")
    gain = rotary.yarn_gain(scaling["factor"], strength) if strength else 1.0
    return LatentAttention(
        query=query._replace(rows=sum(rows, ())),
        turned=key._replace(rows=in_halves(latent)),
        latent=key._replace(rows=(range(latent),)),
        latent_norm=p.norm(f"{name}.kv_a_layernorm", latent, eps=_EPS),
        to_latent=to_latent,
        from_latent=from_latent,
        out=p.linear(f"{name}.o_proj", p.dim, heads * p.s.v_head_dim, has_bias),
        scale=gain**2 * (rest + turned) ** -0.5,
        narrowing=narrowing,
    )


def latent_model(p: Parts, is_sparse: Callable[[int], bool]) -> Description:
    def layer(p: Parts, name: str, number: int) -> list[Block]:
        mlp = glm4_moe.mlp(p, f"{name}.mlp", is_sparse(number))
        return p.layer(name, _attention(p, f"{name}.self_attn"), mlp)

    return p.model(layer, p.rotary(width=p.s.qk_rope_head_dim))


def _attention_keys(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    """Newer files describe the latent as one key head, and give the true sizes apart."""
    turned, latent = keys.count("rope.dimension_count"), keys.count("attention.kv_lora_rank")
    heads = keys.count("attention.head_count", most=groups.MAX_HEADS)
    end = "_mla" if "attention.key_length_mla" in keys else ""
    width, values = (keys.count(f"attention.{part}_length{end}") for part in ("key", "value"))
    absorbed = {"attention.key_length": latent + turned, "attention.value_length": latent}
    keys.insist(absorbed | {"attention.head_count_kv": 1 if end else heads})
    scaling = read_rotary(keys, tensors, turned, known["max_position_embeddings"])
    if scaling["rope_type"] == "yarn" and keys.get(key := "rope.scaling.yarn_log_multiplier", 0):
        scaling |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * keys.positive(key), 6))
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": keys.count("attention.q_lora_rank", 0, least=0) or None,
        "kv_lora_rank": latent,
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": width - turned,
        "v_head_dim": values,
        "rope_parameters": scaling,
    }


def _latent_keys(s: Settings, shapes: Shapes) -> Keys:
    turned, scaling = s.qk_rope_head_dim, rotary.parameters_of(s)
    keys = rotary_keys(scaling, turned, s.max_position_embeddings)
    if scaling["rope_type"] == "yarn" and scaling.get("mscale_all_dim"):
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * scaling["mscale_all_dim"]
    return keys | {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": s.q_lora_rank or 0,
        "attention.kv_lora_rank": s.kv_lora_rank,
        "attention.key_length": s.kv_lora_rank + turned,
        "attention.value_length": s.kv_lora_rank,
        "attention.key_length_mla": s.qk_nope_head_dim + turned,
        "attention.value_length_mla": s.v_head_dim,
    }


def _undo(name: str, s: Fields) -> Undo:
    if not name.endswith("kv_b_proj.weight"):
        return Undo()
    keys, values = _keys_and_values(s)
    return Undo(pieces=(Piece("attn_k_b", keys, True, True), Piece("attn_v_b", values, True)))


_NAMES = glm4_moe.GGUF_NAMES | {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
}
FAMILY = Family(
    "deepseek_v3",
    SETTINGS
    | {
        "routed_scaling_factor": 2.5,
        "n_group": 8,
        "topk_group": 4,
        "first_k_dense_replace": 3,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-6,
    },
    lambda p: latent_model(p, lambda number: number >= p.s.first_k_dense_replace),
    Conversion(
        "deepseek2",
        glm4_moe.GGUF_GROUPS,
        _undo,
        _NAMES,
        attention=_attention_keys,
        keys=(_latent_keys, glm4_moe.mixture_keys),
        without_adapters=(
            *("attn_q", "attn_q_a", "attn_q_b", "attn_kv_a_mqa"),
            *("attn_kv_b", "attn_k_b", "attn_v_b", "output"),
        ),
    ),
)
