"""Gemma 4: wider heads where attention is full, shared keys, inputs for each layer, and experts."""

from typing import Any

import torch

from ...decoder import (
    Attention,
    Block,
    Description,
    LayerInput,
    LayerInputs,
    Mixture,
    Norm,
    Normed,
    Rotary,
    Routing,
    Sum,
)
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes
from ..gguf.metadata import Metadata
from ..gguf.rotary import DIVISORS, read_divisors
from ..parts import Parts
from ..settings import Only, Settings, without
from ..tensors import Stacks, Unsupported
from . import gemma3
from .gemma3 import FULL, SLIDING

_ROTARY: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_type": "default", "rope_theta": 10_000.0},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def _sharing(s: Settings) -> range:
    return range(s.num_hidden_layers - s.num_kv_shared_layers, s.num_hidden_layers)


def _heads(s: Settings, kinds: list[str]) -> dict[str, tuple[int, int]]:
    """A head's width and the number of key heads, for each kind of layer."""
    usual = {"head_dim": s.head_dim, "num_key_value_heads": s.num_key_value_heads}
    count = (s.attention_k_eq_v and s.num_global_key_value_heads) or s.num_key_value_heads
    older = {FULL: {"head_dim": s.global_head_dim, "num_key_value_heads": count}, SLIDING: {}}
    given = {int(number): own for number, own in (s.per_layer_config or {}).items()}
    found: dict[str, Fields] = {}
    for number, kind in enumerate(kinds):
        own = usual | (older[kind] if s.per_layer_config is None else given.get(number, {}))
        if own.keys() != usual.keys() or found.setdefault(kind, own) != own:
            raise Unsupported(f"per_layer_config has settings for layer {number} alone")
    return {kind: (own["head_dim"], own["num_key_value_heads"]) for kind, own in found.items()}


def _attention(
    p: Parts,
    name: str,
    kind: str,
    heads: tuple[int, int],
    turning: Rotary,
    source: Attention | None,
) -> Attention:
    (width, count), has_bias = heads, p.s.attention_bias
    query = p.linear(f"{name}.q_proj", p.s.num_attention_heads * width, p.dim, has_bias)
    own: dict[str, Any] = {
        "query": query,
        "query_norm": p.norm(f"{name}.q_norm", width),
        "out": p.linear(f"{name}.o_proj", p.dim, query.width, has_bias),
    }
    if source:
        return source._replace(reuses_keys=True, **own)
    key, is_same = (
        p.linear(f"{name}.k_proj", count * width, p.dim, has_bias),
        p.s.attention_k_eq_v and kind == FULL,
    )
    return Attention(
        key=key,
        value=key if is_same else p.linear(f"{name}.v_proj", count * width, p.dim, has_bias),
        key_norm=p.norm(f"{name}.k_norm", width),
        value_norm=Norm(torch.ones(width, device="cpu"), p.s.rms_norm_eps),
        scale=1.0,
        window=p.s.sliding_window if kind == SLIDING else None,
        rotary=turning,
        head_width=width,
        **own,
    )


def _with_experts(p: Parts, name: str, dense: Block) -> Block:
    """They stand beside the dense block, and each has norms of its own."""
    assert isinstance(dense.body, Normed)
    count, (mlp, after, _) = p.s.num_experts, dense.body
    scale = p.tensors.floats(f"{name}.router.scale", (p.dim,))
    mixture = Mixture(
        router=p.router(f"{name}.router.proj", count),
        experts=p.experts(f"{name}.experts", Stacks(count, p.s.moe_intermediate_size, p.dim)),
        chosen=p.s.top_k_experts,
        all_reduce=p.tensors.all_reduce(f"{name}.experts"),
        routing=Routing(
            gains=p.tensors.floats(f"{name}.router.per_expert_scale", (count,)),
            norm=Norm(scale, p.s.rms_norm_eps, gain=p.dim**-0.5),
        ),
        norm=p.norm(f"{name}.pre_feedforward_layernorm_2"),
    )
    first, second = (p.norm(f"{name}.post_feedforward_layernorm_{n}") for n in (1, 2))
    return Block(None, Normed(Sum(Normed(mlp, first, dense.norm), Normed(mixture, second)), after))


def _layer_inputs(p: Parts, width: int) -> LayerInputs:
    """The gains of the usual embedding and of its projection cancel, and the table's goes last."""
    size, embedding = p.s.num_hidden_layers * width, "model.embed_tokens_per_layer"
    gain = p.scalar(f"{embedding}.embed_scale", width**0.5)
    return LayerInputs(
        table=p.tensors.matrix(f"{embedding}.weight", (p.s.vocab_size_per_layer_input, size)),
        projection=p.linear("model.per_layer_model_projection", size, p.dim),
        norm=p.norm("model.per_layer_projection_norm", width, gain=1 / gain),
        gain=gain * 0.5**0.5,
    )


def describe(p: Parts) -> Description:
    if p.s.use_bidirectional_attention not in (None, "vision"):
        raise Unsupported("attention is not causal")
    p.s.hidden_act, width = p.s.hidden_activation, p.s.hidden_size_per_layer_input
    heads = _heads(p.s, kinds := [*gemma3.kinds_of(p.s)[:-1], FULL])
    widths = {kind: own[0] for kind, own in heads.items()}
    turnings = gemma3.rotaries(p, p.s.rope_parameters or _ROTARY, widths)
    inputs = _layer_inputs(p, width) if width else None
    sources: dict[str, Attention] = {}  # the last of each kind

    def layer(p: Parts, name: str, number: int) -> list[Block]:
        kind, shares = kinds[number], number in _sharing(p.s)
        source = sources[kind] if shares else None
        sources[kind] = _attention(
            p, f"{name}.self_attn", kind, heads[kind], turnings[kind], source
        )
        inner = p.s.intermediate_size * (2 if shares and p.s.use_double_wide_mlp else 1)
        blocks = gemma3.between_norms(p, name, sources[kind], p.feed_forward(f"{name}.mlp", inner))
        if p.s.enable_moe_block:
            blocks[1] = _with_experts(p, name, blocks[1])
        if inputs:
            gate = p.linear(f"{name}.per_layer_input_gate", width, p.dim)
            out = p.linear(f"{name}.per_layer_projection", p.dim, width)
            body = LayerInput(inputs, number, gate, out, p.activation)
            blocks.append(Block(None, Normed(body, p.norm(f"{name}.post_per_layer_input_norm"))))
        return [
            *blocks[:-1],
            blocks[-1]._replace(scale=p.tensors.floats(f"{name}.layer_scalar", (1,))),
        ]

    return gemma3.model(p, layer, turnings[FULL])


def _unused(s: Settings) -> list[str]:
    parts = ("k_proj", "v_proj", "k_norm")
    return [f"model.layers.{n}.self_attn.{part}" for n in _sharing(s) for part in parts]


def _attention_keys(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    layers, wide = known["num_hidden_layers"], keys.count("attention.key_length")
    narrow, turned = (
        keys.count("attention.key_length_swa"),
        read_divisors(keys, tensors, DIVISORS, wide),
    )
    same = ("attention.value_length", "rope.dimension_count")
    keys.insist({f"{key}{end}": n for key in same for end, n in (("", wide), ("_swa", narrow))})
    if not ((turned == 1) | (turned > 1e20)).all() or not torch.equal(turned, turned.sort()[0]):
        raise keys.refusal("rope.freq_base", f"and {DIVISORS} must only switch its last pairs off")
    own = {
        "rope_theta": keys.positive("rope.freq_base"),
        "partial_rotary_factor": float((turned == 1).double().mean()),
    }
    fields = gemma3.windows(keys, tensors, known | {"rope_parameters": _ROTARY[FULL] | own})
    counts, key = keys.counts("attention.head_count_kv", layers), "attention.head_count_kv"
    by_kind = dict(pairs := {*zip(fields["layer_types"], counts, strict=True)})
    first = fields["layer_types"].index(FULL) if FULL in by_kind else layers
    is_same = not {f"blk.{first}.attn_v.weight", f"blk.{first}.attn_qkv.weight"} & tensors.keys()
    if len(by_kind) < len(pairs) or FULL not in by_kind or (len({*counts}) > 1 and not is_same):
        raise keys.refusal(key)
    return fields | {
        "num_attention_heads": keys.count("attention.head_count", most=groups.MAX_HEADS),
        "num_key_value_heads": by_kind.get(SLIDING, by_kind[FULL]),
        "num_global_key_value_heads": by_kind[FULL],
        "head_dim": narrow,
        "global_head_dim": wide,
        "attention_k_eq_v": is_same,
        "num_kv_shared_layers": keys.count(
            "attention.shared_kv_layers", 0, least=0, most=layers - 1
        ),
    }


def _feed_forward_keys(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    widths = keys.counts("feed_forward_length", known["num_hidden_layers"])
    has_experts, experts = (
        keys.get("expert_count", 0),
        groups.experts("num_experts", "moe_intermediate_size"),
    )
    return (experts(keys, tensors, known) if has_experts else {}) | {
        "enable_moe_block": bool(has_experts),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": known["vocab_size"],
    }


def _keys(s: Settings, shapes: Shapes) -> Keys:
    heads = _heads(s, kinds := [*gemma3.kinds_of(s)[:-1], FULL])
    parameters, wide = s.rope_parameters or _ROTARY, heads[FULL][0]
    narrow = heads.get(SLIDING, heads[FULL])[0]
    divisors = torch.ones(wide // 2, device="cpu")
    divisors[int(wide * parameters[FULL].get("partial_rotary_factor", 1)) // 2 :] = 1e30  # off
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return gemma3.window_keys(kinds, parameters) | {
        **{f"{key}{end}": n for key in widths for end, n in (("", wide), ("_swa", narrow))},
        DIVISORS: divisors,
        "rope.freq_base": float(parameters[FULL]["rope_theta"]),
        "attention.head_count_kv": [heads[kind][1] for kind in kinds],
        "attention.shared_kv_layers": s.num_kv_shared_layers,
        "feed_forward_length": [shapes[f"blk.{n}.ffn_up.weight"][0] for n in range(len(kinds))],
        "embedding_length_per_layer_input": s.hidden_size_per_layer_input or 0,
    }


_NAMES = gemma3.GGUF_NAMES | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
FAMILY = Family(
    "gemma4_text",
    without(gemma3.SETTINGS, "rope_scaling", "rope_theta")
    | {
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "use_bidirectional_attention": None,
        "per_layer_config": None,
        "global_head_dim": 512,  # these two are the older form of that
        "num_global_key_value_heads": None,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "vocab_size_per_layer_input": 262_144,
        "hidden_size_per_layer_input": 256,
        "enable_moe_block": False,
        **dict.fromkeys(("num_experts", "top_k_experts", "moe_intermediate_size")),
        "expert_intermediate_size": Only(None),
    },
    describe,
    Conversion(
        "gemma4",
        (_feed_forward_keys,),
        names=_NAMES,
        attention=_attention_keys,
        fields={"num_experts_per_tok": "top_k_experts"},
        keys=(_keys,),
        # It leaves the experts' scales out of the second's term.
        without_adapters=("per_layer_model_proj", "ffn_down_exps"),
    ),
    unused=_unused,
)
