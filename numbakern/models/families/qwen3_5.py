"""Qwen3.5: three layers in four are gated delta nets, and attention has a gate."""

from collections.abc import Callable, Sequence

import torch

from ...decoder import Attention, Block, DeltaNet, Description, Linear
from ...decoder.description import Body
from .. import rotary
from ..cuts import cuts
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import NAMES, NEGATIVE_EXP, Conversion, Undo, offset_norms, untransposed
from ..gguf.groups import MAX_HEAD_WIDTH, MAX_HEADS, Fields, Tensors
from ..gguf.keys import Keys, Shapes, usual_rotary_keys
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import COMMON, Only, Settings
from ..tensors import Unsupported

SETTINGS = COMMON | {
    "head_dim": 256,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "attention_bias": False,
    "layer_types": None,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "attn_output_gate": Only(True),
    "mlp_only_layers": Only([]),
    "use_sliding_window": Only(False),
    "mamba_ssm_dtype": Only("float32"),
}


def is_linear(p: Parts, number: int, other: Sequence[str] = ("full_attention",)) -> bool:
    if not p.s.layer_types:
        return (number + 1) % p.s.full_attention_interval != 0
    if (kind := p.s.layer_types[number]) not in ("linear_attention", *other):
        raise Unsupported(f"layer {number} has {kind}")
    return kind == "linear_attention"


def gated_attention(p: Parts, name: str) -> Attention:
    heads, width, has_bias = p.s.num_attention_heads, p.s.head_dim, p.s.attention_bias
    query, gate = p.fused(f"{name}.q_proj", cuts(width, width, repeats=heads), has_bias)
    keys = p.s.num_key_value_heads * width
    key, value = (p.linear(f"{name}.{part}_proj", keys, p.dim, has_bias) for part in "kv")
    out = p.linear(f"{name}.o_proj", p.dim, heads * width, has_bias)
    return Attention(query, key, value, out, gate=gate, head_width=width, **p.head_norms(name))


def _projections(p: Parts, name: str) -> list[Linear]:
    heads, values = (
        p.s.linear_num_value_heads,
        p.s.linear_num_value_heads * p.s.linear_value_head_dim,
    )
    mixed = 2 * p.s.linear_num_key_heads * p.s.linear_key_head_dim + values
    widths = {"qkv": mixed, "z": values, "a": heads, "b": heads}
    return [p.linear(f"{name}.in_proj_{part}", width, p.dim) for part, width in widths.items()]


def delta_net(
    p: Parts, name: str, projections: Callable[[Parts, str], list[Linear]] = _projections
) -> DeltaNet:
    if p.activation != "silu":
        raise Unsupported(f"the delta net's activation is {p.s.hidden_act}")
    mixed, gate, decay, rate = projections(p, name)
    convolution = p.convolution(f"{name}.conv1d", mixed.width, p.s.linear_conv_kernel_dim)
    return DeltaNet(
        mixed=mixed,
        gate=gate,
        decay=decay,
        rate=rate,
        convolution=convolution._replace(is_activated=True),
        decay_bias=p.tensors.floats(f"{name}.dt_bias", (decay.width,)),
        log_speed=p.tensors.floats(f"{name}.A_log", (decay.width,)),
        norm=p.norm(f"{name}.norm", p.s.linear_value_head_dim, offset=0.0),
        out=p.linear(f"{name}.out_proj", p.dim, gate.width),
        key_heads=p.s.linear_num_key_heads,
    )


def hybrid(
    p: Parts,
    mlp: Callable[[Parts, str, int], Body],
    projections: Callable[[Parts, str], list[Linear]] = _projections,
) -> Description:
    def layer(p: Parts, name: str, number: int) -> list[Block]:
        second = mlp(p, f"{name}.mlp", number)
        if is_linear(p, number):
            return p.layer(name, delta_net(p, f"{name}.linear_attn", projections), second)
        return p.layer(name, gated_attention(p, f"{name}.self_attn"), second)

    p.norm_offset = 1.0
    return p.model(layer)


def dense(p: Parts, name: str, _: int) -> Body:
    return p.feed_forward(name, p.s.intermediate_size)


GGUF_NAMES = NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}


def linear_attention(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    groups = keys.count("ssm.group_count", most=MAX_HEADS)
    heads, width = keys.count("ssm.time_step_rank", most=MAX_HEADS), keys.count("ssm.inner_size")
    if heads % groups or width % heads:
        raise keys.invalid("ssm.time_step_rank", f"a multiple of {groups} that divides {width}")
    layers, interval = known["num_hidden_layers"], keys.count("full_attention_interval", 4)
    flags = [(layer + 1) % interval != 0 for layer in range(layers)]
    if (key := "attention.recurrent_layers") in keys:
        flags = keys.array(key, bool, keys.count("block_count"))[:layers]
    return {
        "layer_types": ["linear_attention" if flag else "full_attention" for flag in flags],
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": keys.count("ssm.state_size", most=MAX_HEAD_WIDTH),
        "linear_value_head_dim": width // heads,
        "linear_num_key_heads": groups,
        "linear_num_value_heads": heads,
    }


def _sections(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    """Which frequencies follow an image's rows and columns. To text they are all alike."""
    sections = keys.array("rope.dimension_sections", int, 4)[:3]
    own = {"mrope_section": sections, "mrope_interleaved": True}
    return {"rope_parameters": known["rope_parameters"] | own}


def linear_attention_keys(s: Settings, shapes: Shapes) -> Keys:
    """Older versions of llama.cpp know only the interval."""
    flags = [f"blk.{n}.ssm_a" in shapes for n in range(s.num_hidden_layers)]
    return {
        "attention.recurrent_layers": flags,
        "full_attention_interval": [*flags, False].index(False) + 1,
        "ssm.conv_kernel": s.linear_conv_kernel_dim,
        "ssm.state_size": s.linear_key_head_dim,
        "ssm.group_count": s.linear_num_key_heads,
        "ssm.time_step_rank": s.linear_num_value_heads,
        "ssm.inner_size": s.linear_num_value_heads * s.linear_value_head_dim,
    }


def _section_keys(s: Settings, shapes: Shapes) -> Keys:
    sections = rotary.parameters_of(s).get("mrope_section") or [11, 11, 10]
    return {"rope.dimension_sections": [*sections, 0][:4]}


def undo(name: str, s: Fields) -> Undo:
    """transformers keeps the value heads of one key head together, and the file deals them out."""
    _, found, part = name.partition(".linear_attn.")
    if not found:
        return offset_norms(name, s)
    key_heads, heads = s["linear_num_key_heads"], s["linear_num_value_heads"]

    def order(width: int, after: int = 0) -> torch.Tensor:
        places = untransposed(1, key_heads, heads // key_heads, width)
        return torch.cat([torch.arange(after, device="cpu"), after + places])

    match part:
        case "in_proj_qkv.weight" | "conv1d.weight":
            return Undo(order(s["linear_value_head_dim"], 2 * key_heads * s["linear_key_head_dim"]))
        case "in_proj_z.weight":
            return Undo(order(s["linear_value_head_dim"]))
        case "out_proj.weight":
            return Undo(columns=order(s["linear_value_head_dim"]))
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return Undo(order(1))
        case "A_log":
            return Undo(order(1), values=NEGATIVE_EXP)
    return Undo()


GGUF_GROUPS = (linear_attention, groups.partial_rotary, _sections, groups.attention_bias)
GGUF_KEYS = (usual_rotary_keys, linear_attention_keys, _section_keys)
FAMILY = Family(
    "qwen3_5_text",
    SETTINGS | {"intermediate_size": int, "num_key_value_heads": 4},
    lambda p: hybrid(p, dense),
    Conversion("qwen35", (groups.dense, *GGUF_GROUPS), undo, GGUF_NAMES, keys=GGUF_KEYS),
)
