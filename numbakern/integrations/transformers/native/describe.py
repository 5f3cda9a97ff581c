"""A transformers model as a decoder's `Description`, sharing every weight."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ....decoder import Attention, Block, Description, FeedForward, Linear, Mixture, Norm
from ....moe.layer import Int8Experts
from ....quantized.linear import Int8Linear
from ....quantized.tensor import QuantizedWeight
from ...native import Unsupported
from . import _compat, adapters
from .adapters import unwrapped
from .families import FAMILIES, ROTARY_TYPES, SETTINGS, SWITCHES, window_of

_ACTIVATIONS = {"SiLUActivation": "silu", "SiLU": "silu"}
_OURS = (nn.Linear, nn.Embedding, nn.ModuleList, Int8Linear, Int8Experts)
# A class of a family is its prefix and one of these. It may have these children, and no others.
_CHILDREN = {
    "ForCausalLM": "model lm_head",
    "Model": "embed_tokens layers norm rotary_emb",
    "DecoderLayer": "input_layernorm self_attn post_attention_layernorm mlp block_sparse_moe",
    "Attention": "q_proj k_proj v_proj o_proj q_norm k_norm",
    "MLP": "gate_proj up_proj down_proj act_fn router experts",
    "SparseMoeBlock": "gate experts shared_expert shared_expert_gate",
    "MoE": "router experts",
    "Experts": "int8 act_fn",
    "TopKRouter": "",
    "RMSNorm": "",
    "RotaryEmbedding": "",
}


def _check_settings(config: Any) -> None:
    if config.model_type not in FAMILIES:
        raise Unsupported(f"the decoder does not know the family {config.model_type}")
    for name in vars(config).keys() - SETTINGS - set(SWITCHES):
        if not name.startswith("_"):
            raise Unsupported(f"the decoder does not know the setting {name}")
    for name in SWITCHES:
        if (value := getattr(config, name, None)) is not None and value is not False:
            raise Unsupported(f"{name} is set")
    if (implementation := _compat.attention_implementation(config)) not in ("eager", "sdpa"):
        raise Unsupported(f"attention is implemented by {implementation}")


def _modules(module: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """As `named_modules`, but through PEFT's layers, which are checked."""
    adapters.check(name, module)
    yield name, (module := unwrapped(module))
    for key, child in module.named_children():
        yield from _modules(child, f"{name}.{key}".removeprefix("."))


def _check_modules(model: Any) -> None:
    prefix, home = FAMILIES[model.config.model_type].prefix, _compat.modeling_module(model.config)
    known = {
        getattr(home, prefix + end, None): set(names.split()) for end, names in _CHILDREN.items()
    }
    for name, function in _compat.functions_in_use(model.config):
        if not _compat.is_original(function):
            raise Unsupported(f"{name} has been replaced")
    for name, module in _modules(model):
        kind, where = type(module), name or "the model"
        if not _compat.is_original(kind.forward):
            raise Unsupported(f"{where} has a forward that the decoder does not know")
        if kind in known:
            if extra := {child for child, _ in module.named_children()} - known[kind]:
                raise Unsupported(f"{where} has the unknown child {min(extra)}")
        elif kind not in _OURS and kind.__name__ not in _ACTIVATIONS:
            raise Unsupported(f"{where} is a {kind.__name__}, which the decoder does not know")
        if module.training and kind in known:  # where dropout and jitter are
            raise Unsupported(f"{where} is in training mode; call model.eval()")
        if name and _compat.has_users_hooks(module):
            raise Unsupported(f"{where} has a hook, or a forward of its own")


def _linear(wrapper: Any) -> Linear:
    module, term = unwrapped(wrapper), adapters.of_dense(wrapper)
    weight = module.weight
    if type(module) is Int8Linear and isinstance(weight, QuantizedWeight):
        weight = weight.replace(activation_dtype=module.activation_dtype)
    return Linear(weight, getattr(module, "bias", None), term)


def _router(wrapper: Any) -> Linear:
    """It is so small that its adapter is added to a copy."""
    weight, bias, term = _linear(wrapper)
    return Linear(weight + (term.b.T @ term.a).to(weight.dtype) if term else weight, bias)


def _bare(wrapper: Any) -> Any:
    if adapters.is_adapted(wrapper):
        raise Unsupported(f"a {type(unwrapped(wrapper)).__name__} has an adapter")
    return unwrapped(wrapper)


def _norm(wrapper: Any) -> Norm:
    return Norm(_bare(wrapper).weight, _bare(wrapper).variance_epsilon)


def _attention(module: Any, window: int | None) -> Attention:
    norms = [
        _norm(getattr(module, name)) if hasattr(module, name) else None
        for name in ("q_norm", "k_norm")
    ]
    return Attention(
        query=_linear(module.q_proj),
        key=_linear(module.k_proj),
        value=_linear(module.v_proj),
        out=_linear(module.o_proj),
        scale=module.scaling,
        window=window,
        sinks=getattr(module, "sinks", None),
        query_norm=norms[0],
        key_norm=norms[1],
    )


def _dense(module: Any) -> FeedForward:
    module = _bare(module)
    gate, up, down = map(_linear, (module.gate_proj, module.up_proj, module.down_proj))
    return FeedForward(gate, up, down, _ACTIVATIONS[type(module.act_fn).__name__])


def _mixture(module: Any) -> Mixture:
    router, held = (
        getattr(module, "router", None) or module.gate,
        getattr(unwrapped(module.experts), "int8", None),
    )
    if held is None or held.shard:
        raise Unsupported("the experts are sharded" if held else "some experts are not quantised")
    weights = (
        getattr(held, f"w{n}").replace(activation_dtype=held.activation_dtype) for n in "123"
    )
    biases = held.bias1, held.bias2, held.bias3
    gate, down, up = map(Linear, weights, biases, adapters.of_experts(module.experts))
    is_shared = hasattr(module, "shared_expert")
    return Mixture(
        router=_router(router),
        experts=FeedForward(gate, up, down, held.activation, held.limit),
        chosen=unwrapped(router).top_k,
        renormalize=getattr(unwrapped(router), "norm_topk_prob", True),
        shared=_dense(module.shared_expert) if is_shared else None,
        shared_gate=_router(module.shared_expert_gate) if is_shared else None,
    )


def feed_forward_of(layer: Any) -> Any:
    return _bare(getattr(layer, "mlp", None) or layer.block_sparse_moe)


def layers_of(model: Any) -> list[Any]:
    return [*map(_bare, model.model.layers)][: model.config.num_hidden_layers]


@torch.no_grad()
def describe(model: Any) -> Description:
    """Raises Unsupported unless every module and setting is one that we know."""
    config = model.config
    _check_settings(config)
    _check_modules(model)
    base, is_granite, blocks = model.model, FAMILIES[config.model_type].is_granite, []
    if base.rotary_emb.rope_type not in ROTARY_TYPES:
        raise Unsupported(f"rotary positions of the type {base.rotary_emb.rope_type}")
    if (embedding := _bare(base.embed_tokens)).max_norm is not None:
        raise Unsupported("the embedding has a max_norm")
    for number, layer in enumerate(layers_of(model)):
        attention, mlp = _bare(layer.self_attn), feed_forward_of(layer)
        if (
            attention.config is not config
            or attention.layer_idx != number
            or not attention.is_causal
        ):
            raise Unsupported(f"the attention of layer {number} has been changed or moved")
        gain = layer.residual_multiplier if is_granite else 1.0
        body = _mixture(mlp) if hasattr(mlp, "experts") else _dense(mlp)
        blocks += [
            Block(
                _norm(layer.input_layernorm), _attention(attention, window_of(config, number)), gain
            ),
            Block(_norm(layer.post_attention_layernorm), body, gain),
        ]
    dtypes = {embedding.weight.dtype, *(block.norm.weight.dtype for block in blocks)}
    if len(dtypes) > 1 or torch.float64 in dtypes:
        raise Unsupported(f"the model is in {' and '.join(sorted(map(str, dtypes)))}")
    unrounded = getattr(embedding.weight, "unrounded", None)
    return Description(
        embedding=embedding.weight if unrounded is None else unrounded,
        blocks=tuple(blocks),
        norm=_norm(base.norm),
        head=_linear(model.lm_head),
        frequencies=base.rotary_emb.inv_freq,
        rotary_gain=base.rotary_emb.attention_scaling,
        embedding_gain=base.embedding_multiplier if is_granite else 1.0,
        logit_gain=1 / config.logits_scaling if is_granite else 1.0,
        dtype=dtypes.pop(),
    )
