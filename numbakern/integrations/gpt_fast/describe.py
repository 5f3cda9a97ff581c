"""A converted Mixtral as a decoder's `Description`, sharing every weight."""

from typing import Any

import torch
from torch import nn

from ...decoder import Attention, Block, Description, FeedForward, Linear, Mixture, Norm, Turns
from ...moe.layer import ConditionalFeedForward, MoEFeedForward
from ...quantized.linear import Int8Linear
from ...quantized.tensor import QuantizedWeight
from ...runtime._compat import is_hooked
from ..native import STATE, Unsupported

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
    return {type(module) for name, module in model.named_modules() if _place(name) in _MEMBERS}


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


def _linear(module: Any, rows: slice = slice(None)) -> Linear:
    weight = module.weight.detach()[rows]
    if type(module) is Int8Linear and isinstance(weight, QuantizedWeight):
        weight = weight.replace(activation_dtype=module.activation_dtype)
    return Linear(weight, None if module.bias is None else module.bias.detach()[rows])


def _norm(module: Any) -> Norm:
    return Norm(module.weight, module.eps)


def _attention(module: Any, head_dim: int) -> Attention:
    queries, keys = module.n_head * head_dim, module.n_local_heads * head_dim
    if getattr(module, "clip_qkv", None) is not None:
        raise Unsupported("clip_qkv is set")
    if (module.dim, module.head_dim) != (queries, head_dim):
        raise Unsupported("the sizes of attention disagree")
    return Attention(
        query=_linear(module.wqkv, slice(queries)),
        key=_linear(module.wqkv, slice(queries, queries + keys)),
        value=_linear(module.wqkv, slice(queries + keys, None)),
        out=_linear(module.wo),
    )


def _mixture(module: Any) -> Mixture:
    held = module.cond_ffn
    if held.shard is not None:
        raise Unsupported("the experts are sharded")
    weights = (getattr(held, name) for name in held.weight_names)
    gate, down, up = (
        Linear(weight.replace(activation_dtype=held.activation_dtype), bias)
        for weight, bias in zip(weights, held.tensors()[6:], strict=True)
    )
    experts = FeedForward(gate, up, down, held.activation, held.limit)
    return Mixture(_linear(module.gate), experts, module.num_activated_experts, module.renormalize)


def describe(model: Any) -> Description:
    """Raises Unsupported unless every module and setting is one that we know."""
    if extra := vars(model.config).keys() - set(_SETTINGS.split()):
        raise Unsupported(f"the decoder does not know the setting {min(extra)}")
    _check_modules(model)
    if model.freqs_cis is None:
        raise Unsupported("setup_caches has not been called")
    if getattr(model.config, "clip_qkv", None) is not None:
        raise Unsupported("clip_qkv is set")
    if model.tok_embeddings.max_norm is not None:
        raise Unsupported("the embedding has a max_norm")
    blocks, head_dim = [], 2 * model.freqs_cis.shape[1]
    for layer in model.layers:
        blocks += [
            Block(_norm(layer.attention_norm), _attention(layer.attention, head_dim)),
            Block(_norm(layer.ffn_norm), _mixture(layer.block_sparse_moe)),
        ]
    floats = model.tok_embeddings.weight, model.norm.weight, *(b.norm.weight for b in blocks)
    if len(dtypes := {tensor.dtype for tensor in floats}) > 1 or torch.float64 in dtypes:
        raise Unsupported(f"the model is in {' and '.join(sorted(map(str, dtypes)))}")
    return Description(
        embedding=model.tok_embeddings.weight,
        blocks=tuple(blocks),
        norm=_norm(model.norm),
        head=_linear(model.output),
        frequencies=Turns(model.freqs_cis),
        dtype=dtypes.pop(),
        rotates_neighbours=True,
    )
