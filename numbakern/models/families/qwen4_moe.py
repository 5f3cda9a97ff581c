"""Qwen4's mixtures of experts, which also look up n-grams."""

from ...decoder import NGrams
from ...decoder.blocks.indexer import MAX_BUDGET
from ..family import Family
from ..gguf import groups
from ..gguf.conversion import Conversion, Piece, Undo
from ..gguf.groups import Fields, Tensors
from ..gguf.keys import Keys, Shapes
from ..gguf.metadata import Metadata
from ..parts import Parts
from ..settings import Settings
from . import qwen3_5, qwen3_5_moe, qwen4
from .qwen2_moe import with_shared_expert

_CONSTANTS = {
    "layer_multipliers": "ple.layer_multipliers",
    "ngram_heads_vocab_sizes": "ple.head_vocab_sizes",
    "ngram_heads_offsets": "ple.head_offsets",
}
_SIZES = {
    "hc_count": "hyper_connection.count",
    "hc_lowrank": "hyper_connection.low_rank",
    "indexer_n_heads": "attention.indexer.head_count",
    "indexer_head_dim": "attention.indexer.key_length",
}


def _end(s: Settings) -> int:
    return s.eos_token_id[0] if isinstance(s.eos_token_id, list) else s.eos_token_id


def _ngrams(p: Parts, layer: str, number: int) -> list[NGrams]:
    if number + 1 not in (p.s.ple_layer_ids or ()):
        return []
    name, width, streams = f"{layer}.ple", p.s.ple_embed_dim or p.dim, p.s.hc_count * p.dim
    heads, multiple = (
        (p.s.ngram_size - 1) * p.s.heads_per_ngram,
        p.s.make_ngram_vocab_size_divisible_by,
    )
    multipliers, sizes, starts = (
        p.tensors.integers(f"{name}.ple_embedding.{buffer}", (count,))
        for buffer, count in zip(_CONSTANTS, (p.s.ngram_size, heads, heads), strict=True)
    )
    shape = -(-int(sizes.sum()) // multiple) * multiple, width // heads
    convolution = p.convolution(f"{name}.conv1d", streams, p.s.ple_conv_kernel_size)
    block = NGrams(
        table=p.tensors.matrix(f"{name}.ple_embedding.ngram_embedding.weight", shape),
        multipliers=multipliers,
        sizes=sizes,
        starts=starts,
        end=_end(p.s),
        key=p.linear(f"{name}.key_proj", streams, width),
        value=p.linear(f"{name}.value_proj", p.dim, width),
        query_norm=p.norm(f"{name}.norm_query", streams, run=p.dim),
        key_norm=p.norm(f"{name}.norm_key", streams, run=p.dim),
        value_norm=p.norm(f"{name}.norm_conv", streams, run=p.dim),
        convolution=convolution._replace(is_activated=True, spacing=p.s.ngram_size),
    )
    return [block]


def _indexer(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    """A ratio of 0 turns it off, and so does a budget that holds the context."""
    ratios = keys.counts(key := "attention.compress_ratios", known["num_hidden_layers"], least=0)
    kinds = [kind.replace("full", "indexed") for kind in known["layer_types"]]
    ratio, *others = {r for r, kind in zip(ratios, kinds, strict=True) if "indexed" in kind} or {0}
    if others:
        raise keys.refusal(key, "and numbakern needs all layers of attention alike")
    budget, everything = (
        keys.count("attention.indexer.top_k"),
        min(known["max_position_embeddings"], MAX_BUDGET),
    )
    return {
        "layer_types": kinds,
        "indexer_budget": budget if ratio else -(-everything // 4) * 4,
        "indexer_compress_ratio": ratio or 4,
        "output_gate_type": "sigmoid",
    }


def _table(keys: Metadata, tensors: Tensors, known: Fields) -> Fields:
    if "ple.layers" not in keys:
        return {}
    [layer], longest = keys.array("ple.layers", int, 1), keys.count("ple.ngram_size", least=2)
    heads = (longest - 1) * keys.count("ple.heads_per_ngram")
    _, sizes, _ = (keys.array(key, int) for key in _CONSTANTS.values())
    table = tensors.get("per_layer_token_embd.weight")
    keys.get("ple.image_token_id", None)
    return {
        "ple_layer_ids": [layer + 1],
        "ngram_size": longest,
        "heads_per_ngram": heads // (longest - 1),
        "ple_embed_dim": heads * keys.count("embedding_length_per_layer_input"),
        "ple_conv_kernel_size": keys.count("ple.conv_kernel"),
        "eos_token_id": keys.count("ple.eos_token_id", least=0),
        "ngram_vocab_size_base": min(sizes, default=2),
        "make_ngram_vocab_size_divisible_by": table.shape[0] if table else 1,
    }


def _keys(s: Settings, shapes: Shapes) -> Keys:
    attends = [f"blk.{n}.attn_q.weight" in shapes for n in range(s.num_hidden_layers)]
    keys = {key: getattr(s, name) for name, key in _SIZES.items()} | {
        "attention.indexer.top_k": s.indexer_budget,
        "attention.compress_ratios": [s.indexer_compress_ratio * flag for flag in attends],
    }
    if not s.ple_layer_ids:
        return keys
    return keys | {
        "ple.layers": [number - 1 for number in s.ple_layer_ids],
        "ple.ngram_size": s.ngram_size,
        "ple.heads_per_ngram": s.heads_per_ngram,
        "ple.conv_kernel": s.ple_conv_kernel_size,
        "ple.eos_token_id": _end(s),
        "embedding_length_per_layer_input": shapes["per_layer_token_embd.weight"][1],
    }


def _undo(name: str, s: Fields) -> Undo:
    if name.endswith("index_qk_proj.weight"):
        names = "indexer.q_proj", "indexer.k_proj"
        return Undo(pieces=tuple(map(Piece, names, qwen4.queries_and_key(s))))
    return qwen3_5.undo(name, s)


_MIXERS = {
    "attn_hyper_connection": "hc_attn",
    "mlp_hyper_connection": "hc_ffn",
    "model.hyper_connection_mixer": "output_hc",
}
_OF_A_MIXER = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}
_NAMES = (
    qwen3_5.GGUF_NAMES
    | {f"{m}.{part}": f"{_MIXERS[m]}_{_OF_A_MIXER[part]}" for m in _MIXERS for part in _OF_A_MIXER}
    | {f"self_attn.indexer.{part}_layernorm": f"indexer.{part}_norm" for part in "qk"}
    | {f"ple.{part}_proj": f"ple_{part}" for part in ("key", "value")}
    | {f"ple.{part}": f"ple_{part}" for part in ("norm_key", "norm_query", "norm_conv", "conv1d")}
    | {"ple.ple_embedding.ngram_embedding": "/per_layer_token_embd"}
)
FAMILY = Family(
    "qwen4_moe_text",
    qwen3_5_moe.SETTINGS
    | qwen4.SETTINGS
    | {
        "norm_topk_prob": True,
        "eos_token_id": None,
        "ple_layer_ids": None,
        "ple_embed_dim": None,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 8,
        "make_ngram_vocab_size_divisible_by": 128,
        # These have gone into its buffers and files.
        **dict.fromkeys(
            ("ngram_vocab_size_base", "seed", "split_ngram_parts", "number_of_conv_states")
        ),
    },
    lambda p: qwen4.on_streams(p, lambda p, name, _: with_shared_expert(p, name), _ngrams),
    Conversion(
        "qwen4exp",
        (*qwen3_5_moe.EXPERTS, *qwen3_5.GGUF_GROUPS, groups.counts(**_SIZES), _indexer, _table),
        _undo,
        _NAMES,
        constants=_CONSTANTS,
        keys=(*qwen3_5.GGUF_KEYS, _keys),
    ),
    aliases=("qwen4_exp_text",),
)
