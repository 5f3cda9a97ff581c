"""A converted Mixtral under the names and settings of that family."""

from typing import Any

from torch import nn

from ...decoder import Description, Norm, Turns
from ...models import families
from ...models.parts import EMBEDDING
from ...moe.layer import ConditionalFeedForward, MoEFeedForward
from ...quantized.linear import Int8Linear
from ...runtime._compat import is_hooked
from ..native import STATE, Unsupported
from ..native.live import Live
from ..subclassing import own_class

# The classes are the user's own, so we know each by its place. It may hold these, and nothing else.
_MEMBERS = {
    "": "config tok_embeddings layers norm output freqs_cis mask_cache causal_mask max_batch_size "
    f"max_seq_length forward {STATE}",
    "layer": "attention block_sparse_moe attention_norm ffn_norm",
    "attention": "wqkv wo kv_cache n_head n_local_heads head_dim dim clip_qkv",
    "kv_cache": "k_cache v_cache",
    **dict.fromkeys(("norm", "attention_norm", "ffn_norm"), "weight eps"),
}
_CLASSES = {
    "tok_embeddings": (nn.Embedding,),
    "layers": (nn.ModuleList,),
    "block_sparse_moe": (MoEFeedForward,),
    "cond_ffn": (ConditionalFeedForward,),
    **dict.fromkeys(("wqkv", "wo", "gate", "output"), (Int8Linear, nn.Linear)),
}
_SETTINGS = """
    block_size vocab_size n_layer n_head dim intermediate_size n_local_heads head_dim rope_base
    norm_eps num_experts num_activated_experts clip_qkv
"""
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def _place(name: str) -> str:
    return "layer" if (last := name.rpartition(".")[2]).isdigit() else last


def own_classes(model: Any) -> set[type]:
    return {own_class(module) for name, module in model.named_modules() if _place(name) in _MEMBERS}


def _check_modules(model: Any) -> None:
    first: dict[str, type] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        place, kind, where = _place(name), type(module), name or "the model"
        if place in _MEMBERS and first.setdefault(place, kind) is kind:
            held = *module.named_children(), *module.named_parameters(recurse=False)
            members = {*vars(module), *dict(held), *dict(module.named_buffers(recurse=False))}
            if extra := members - _OF_ANY_MODULE - set(_MEMBERS[place].split()):
                raise Unsupported(f"{where} has the unknown member {min(extra)}")
        elif kind not in _CLASSES.get(place, ()):
            raise Unsupported(f"{where} is a {kind.__name__}, which the decoder does not know")
        if name and is_hooked(module):
            raise Unsupported(f"{where} has a hook, or a forward of its own")


def _add_layer(live: Live, name: str, layer: Any) -> dict[str, Any]:
    """Returns the settings that it has."""
    attention, mixture = layer.attention, layer.block_sparse_moe
    held, queries = mixture.cond_ffn, attention.n_head * attention.head_dim
    for own, module in {
        "input_layernorm": layer.attention_norm,
        "post_attention_layernorm": layer.ffn_norm,
        "qkv": attention.wqkv,
        "self_attn.o_proj": attention.wo,
        "mlp.gate": mixture.gate,
    }.items():
        live.add(f"{name}.{own}", module)
    live.add_experts(f"{name}.mlp.experts", held)
    fused, keys = live.left.pop(f"{name}.qkv.weight"), attention.n_local_heads * attention.head_dim
    rows = slice(queries), slice(queries, queries + keys), slice(queries + keys, None)
    for part, own_rows in zip("qkv", rows, strict=True):
        live.left[f"{name}.self_attn.{part}_proj.weight"] = fused[own_rows]
    if attention.dim != queries or held.limit is not None or not mixture.renormalize:
        raise Unsupported(f"{name} has other sizes or options than gpt-fast's")
    return {
        "num_attention_heads": attention.n_head,
        "num_key_value_heads": attention.n_local_heads,
        "head_dim": attention.head_dim,
        "clip_qkv": getattr(attention, "clip_qkv", None),
        "num_local_experts": mixture.num_experts,
        "num_experts_per_tok": mixture.num_activated_experts,
        "intermediate_size": mixture.intermediate_size,
        "hidden_act": held.activation,
        "rms_norm_eps": layer.attention_norm.eps,
        "_other_eps": layer.ffn_norm.eps,
    }


def describe(model: Any, live: Live) -> Description:
    """Raises Unsupported unless every module and setting is one that we know."""
    if extra := vars(model.config).keys() - set(_SETTINGS.split()):
        raise Unsupported(f"the decoder does not know the setting {min(extra)}")
    _check_modules(model)
    if model.freqs_cis is None:
        raise Unsupported("setup_caches has not been called")
    if getattr(model.config, "clip_qkv", None) is not None or model.tok_embeddings.max_norm:
        raise Unsupported("clip_qkv or the embedding's max_norm is set")
    first, *others = (_add_layer(live, f"model.layers.{n}", m) for n, m in enumerate(model.layers))
    if others != [first] * len(others) or first["rms_norm_eps"] != first["_other_eps"]:
        raise Unsupported("the layers differ in their settings")
    live.add("model.embed_tokens", model.tok_embeddings)
    live.add("model.norm", model.norm)
    live.add("lm_head", model.output)
    vocabulary, dim = model.tok_embeddings.weight.shape
    sizes = {"vocab_size": vocabulary, "hidden_size": dim, "num_hidden_layers": len(model.layers)}
    found = families.describe(
        {"model_type": "mixtral", **sizes, **first}, live, live.dtype(EMBEDDING)
    )
    return found._replace(
        norm=Norm(model.norm.weight, model.norm.eps),
        frequencies=Turns(model.freqs_cis),
        rotates_neighbours=True,
    )
