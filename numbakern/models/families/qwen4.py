"""Qwen4: Qwen3.5's blocks on several residual streams, with an indexer for attention."""

from collections.abc import Callable, Mapping
from typing import Any

from ...decoder import Description, Indexer, Mixer, StreamsBlock
from ...decoder.description import Body
from ..cuts import Cut, cuts
from ..family import Family
from ..parts import Parts
from ..settings import Only
from ..tensors import Unsupported
from . import qwen3_5

SETTINGS = qwen3_5.SETTINGS | {
    "partial_rotary_factor": 1.0,
    "hc_count": 4,
    "hc_lowrank": 320,
    "indexer_n_heads": int,
    "indexer_kv_heads": Only(1),
    "indexer_head_dim": int,
    "indexer_budget": int,
    "indexer_compress_ratio": int,
    "output_gate_type": None,
}


def queries_and_key(s: Mapping[str, Any]) -> list[Cut]:
    return cuts(s["indexer_n_heads"] * s["indexer_head_dim"], s["indexer_head_dim"])


def _first(p: Parts, name: str, number: int) -> Body:
    if qwen3_5.is_linear(p, number, ("full_attention", "indexed_attention")):
        if (gate := p.s.output_gate_type or "silu") not in ("silu", "sigmoid"):
            raise Unsupported(f"output_gate_type is {gate}")
        return qwen3_5.delta_net(p, f"{name}.linear_attn")._replace(gate_activation=gate)
    query, key = p.fused(f"{name}.self_attn.indexer.index_qk_proj", queries_and_key(vars(p.s)))
    norms = [p.norm(f"{name}.self_attn.indexer.{part}_layernorm", key.width) for part in "qk"]
    indexer = Indexer(
        query, key, norms[0], norms[1], p.s.indexer_budget, p.s.indexer_compress_ratio
    )
    return qwen3_5.gated_attention(p, f"{name}.self_attn")._replace(indexer=indexer)


def _mixer(p: Parts, name: str) -> Mixer:
    width = p.s.hc_count * p.dim
    return Mixer(
        norm=p.norm(f"{name}.hc_norm", width, run=p.dim),
        down=p.linear(f"{name}.input_mix_weight_down", p.s.hc_lowrank, width),
        up=p.linear(f"{name}.input_mix_weight_up", width, p.s.hc_lowrank),
    )


def _block(p: Parts, name: str, body: Body) -> StreamsBlock:
    shares = p.linear(f"{name}.block_inject_weight", p.s.hc_count, p.s.hc_count * p.dim)
    return StreamsBlock(_mixer(p, name), shares, body)


def on_streams(
    p: Parts,
    mlp: Callable[[Parts, str, int], Body],
    before: Callable[[Parts, str, int], list[Any]] = lambda *_: [],
) -> Description:
    def layer(p: Parts, name: str, number: int) -> list[Any]:
        first = _block(p, f"{name}.attn_hyper_connection", _first(p, name, number))
        second = _block(p, f"{name}.mlp_hyper_connection", mlp(p, f"{name}.mlp", number))
        return [*before(p, name, number), first, second]

    p.norm_offset = 1.0
    return p.model(layer, norm=_mixer(p, "model.hyper_connection_mixer"))


FAMILY = Family(
    "qwen4_text", SETTINGS | {"intermediate_size": int}, lambda p: on_streams(p, qwen3_5.dense)
)
