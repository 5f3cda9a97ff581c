"""LFM2: most layers have a short gated convolution in the place of attention."""

from collections.abc import Callable

from ...decoder import Attention, Block, Description, FeedForward, GatedConvolution
from ...decoder.description import Body
from ..cuts import cuts
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, Conversion
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes, usual_rotary_keys
from ..gguf.metadata import Metadata
from ..gguf.rotary import read_rotary
from ..parts import Parts
from ..settings import COMMON, Only, Settings, without
from ..tensors import Unsupported

SETTINGS = without(COMMON, "rms_norm_eps") | {
    "intermediate_size": 12288,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "tie_embedding": None,  # which overrides that
    "conv_bias": False,
    "conv_L_cache": 3,
    "layer_types": None,
    "hidden_act": Only("silu"),
}
# Its makers' configs repeat other settings under these names, or say how training began.
_IDLE = """
    block_dim block_norm_eps conv_dim conv_dim_out num_heads theta block_mlp_init_scale
    block_out_init_scale block_use_xavier_init conv_use_xavier_init
"""


def _attention(p: Parts, name: str) -> Attention:
    width = p.s.head_dim
    queries, keys = p.s.num_attention_heads * width, p.s.num_key_value_heads * width
    return Attention(
        query=p.linear(f"{name}.q_proj", queries, p.dim),
        key=p.linear(f"{name}.k_proj", keys, p.dim),
        value=p.linear(f"{name}.v_proj", keys, p.dim),
        out=p.linear(f"{name}.out_proj", p.dim, queries),
        query_norm=p.norm(f"{name}.q_layernorm", width),
        key_norm=p.norm(f"{name}.k_layernorm", width),
        head_width=width,
    )


def _convolution(p: Parts, name: str) -> GatedConvolution:
    before, after, value = p.fused(f"{name}.in_proj", cuts(p.dim, p.dim, p.dim), p.s.conv_bias)
    convolution = p.convolution(f"{name}.conv", p.dim, p.s.conv_L_cache, p.s.conv_bias)
    out = p.linear(f"{name}.out_proj", p.dim, p.dim, p.s.conv_bias)
    return GatedConvolution(before, after, value, convolution, out)


def dense(p: Parts, name: str, inner: int) -> FeedForward:
    gate, up = (p.linear(f"{name}.{part}", inner, p.dim) for part in ("w1", "w3"))
    return FeedForward(gate, up, p.linear(f"{name}.w2", p.dim, inner))


def hybrid(p: Parts, mlp: Callable[[str, int], Body]) -> Description:
    def layer(p: Parts, name: str, number: int) -> list[Block]:
        if (kind := p.s.layer_types[number]) not in ("conv", "full_attention"):
            raise Unsupported(f"layer {number} has {kind}")
        first = (
            _convolution(p, f"{name}.conv")
            if kind == "conv"
            else _attention(p, f"{name}.self_attn")
        )
        return [
            Block(p.norm(f"{name}.operator_norm"), first),
            Block(p.norm(f"{name}.ffn_norm"), mlp(f"{name}.feed_forward", number)),
        ]

    p.s.rms_norm_eps = p.s.norm_eps
    if p.s.tie_embedding is not None:
        p.s.tie_word_embeddings = p.s.tie_embedding
    return p.model(layer, norm=p.norm("model.embedding_norm"))


def describe(p: Parts) -> Description:
    numbers, inner = range(p.s.num_hidden_layers), p.s.block_ff_dim or p.s.intermediate_size
    attending = numbers if p.s.full_attn_idxs is None else p.s.full_attn_idxs
    usual = ["full_attention" if number in attending else "conv" for number in numbers]
    p.s.layer_types, multiple = p.s.layer_types or usual, p.s.block_multiple_of
    if p.s.block_auto_adjust_ff_dim:
        inner = int(2 * inner / 3)
        if p.s.block_ffn_dim_multiplier is not None:
            inner = -(-int(p.s.block_ffn_dim_multiplier * inner) // multiple) * multiple
    return hybrid(p, lambda name, _: dense(p, name, inner))


def _layers(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    """A convolution has no key heads."""
    counts = keys.counts(key := "attention.head_count_kv", known["num_hidden_layers"], least=0)
    if len({*counts} - {0}) > 1:
        raise keys.refusal(key, "and numbakern needs all layers of attention alike")
    fields = groups.heads(keys, known, max(*counts, 1))
    return fields | {
        "rope_parameters": read_rotary(
            keys, tensors, fields["head_dim"], known["max_position_embeddings"]
        ),
        "layer_types": ["full_attention" if count else "conv" for count in counts],
        "conv_L_cache": keys.count("shortconv.l_cache"),
        "conv_bias": any(name.endswith("shortconv.conv.bias") for name in tensors),
    }


def _layer_keys(s: Settings, shapes: Shapes) -> Keys:
    attends = [f"blk.{n}.attn_q.weight" in shapes for n in range(s.num_hidden_layers)]
    return {
        "attention.head_count_kv": [s.num_key_value_heads * flag for flag in attends],
        "feed_forward_length": shapes.get("blk.0.ffn_up.weight", (s.intermediate_size,))[0],
        "shortconv.l_cache": s.conv_L_cache,
    }


GGUF = Conversion(
    "lfm2",
    (groups.dense, lambda *_: {"block_auto_adjust_ff_dim": False}),
    names=NAMES
    | {
        "model.embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "ffn_norm": "ffn_norm",
        "self_attn.out_proj": "attn_output",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w2": "ffn_down",
        "feed_forward.w3": "ffn_up",
        "feed_forward.gate": "ffn_gate_inp",
        "feed_forward.expert_bias": "exp_probs_b.bias",
    },
    attention=_layers,
    fields={"rms_norm_eps": "norm_eps"},
    keys=(usual_rotary_keys, _layer_keys),
)
FAMILY = Family(
    "lfm2",
    SETTINGS
    | dict.fromkeys(("full_attn_idxs", "block_ff_dim", *_IDLE.split()))
    | {
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
        "block_use_swiglu": Only(True),
        "use_pos_enc": Only(True),
    },
    describe,
    GGUF,
)
