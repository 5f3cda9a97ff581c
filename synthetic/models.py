"""Tiny random transformers models of any architecture, and their int8 weights in float."""

import copy
import importlib
import json
from contextlib import ExitStack
from functools import partial
from itertools import count

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from numbakern.integrations.transformers import Int8Config, surgery
from numbakern.integrations.transformers.experts import holds_experts
from numbakern.integrations.transformers.selection import select

SIZES = {
    "hidden_size d_model n_embd": 64,
    "intermediate_size ffn_hidden_size d_ff dense_intermediate_size intermediate_size_mlp": 48,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size": 40,
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size prefix_dense_intermediate_size": 40,
    "vocab_size unpadded_vocab_size vocab_size_per_layer_input": 160,
    "num_attention_heads num_key_value_heads n_heads n_head index_n_heads index_num_heads": 4,
    "head_dim v_head_dim kv_channels qk_head_dim index_head_dim": 16,
    "qk_rope_head_dim qk_nope_head_dim": 8,
    "kv_lora_rank q_lora_rank o_lora_rank": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 8,
    "num_experts_per_tok moe_topk moe_k top_k_experts num_experts_per_token": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings n_positions": 128,
}
SIZES = {name: size for names, size in SIZES.items() for name in names.split()}


def tiny_config(model_type, layers=2, **changes):
    usual = AutoConfig.for_model(model_type).get_text_config()
    fields = usual.to_dict()
    values = {name: size for name, size in SIZES.items() if name in fields}
    values |= {
        name: layers
        for name in ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
        if name in fields
    }
    if "kv_lora_rank" in fields:
        values.pop("head_dim", None)
    return type(usual)(**values | changes)


def tiny_model(model_type, dtype=torch.float32, **changes):
    return randomised(tiny_config(model_type, **changes), dtype)


def tiny_tokenizer():
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(160)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words)


def model_class(config):
    for auto in (AutoModelForCausalLM, AutoModel):
        if type(config) in auto._model_mapping:
            return auto._model_mapping[type(config)]
    # The text part of a multimodal model has no auto class.
    module = importlib.import_module(type(config).__module__.replace("configuration_", "modeling_"))
    return getattr(module, type(config).__name__.replace("Config", "Model"))


def randomised(config, dtype=torch.float32):
    """Weights large enough that every layer, bias and clamp shows in the output."""
    torch.manual_seed(0)
    model = model_class(config)._from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for name, param in model.named_parameters():
            if param.dim() > 1 or name.endswith("bias"):
                param.normal_(std=0.4 if "gate_up_proj" in name else 0.12)
    return model


def rounded(model, config=None):
    """A float copy whose weights are those that int8 can hold: what ours must compute exactly."""
    model = copy.deepcopy(model)
    for name, layout in surgery.weight_names(select(model, config or Int8Config())).items():
        weight = model.get_parameter(name).detach().clone()
        for matrix in layout.matrices(name.rpartition(".")[2], weight):
            scales = (matrix.float().abs().amax(-1, keepdim=True) / 127.5).clamp(min=2.0**-23)
            matrix.copy_((matrix.float() / scales).round().clamp(-128, 127) * scales)
        model.get_parameter(name).data = weight  # so that a tied embedding follows
    return model


TOKENS = torch.randint(3, 160, (2, 12), generator=torch.Generator().manual_seed(0))


def _route(routing, name, calls, module, args, kwargs):
    """Experts take the tokens first, and then their choices and the weights of those."""
    tokens = {key: kwargs[key] for key in ["hidden_states"] if key in kwargs}
    choices, named = routing.setdefault((name, next(calls)), (args[1:], kwargs))
    return (*args[:1], *choices), named | tokens


@torch.no_grad()
def outputs(model, routing=None):
    """An empty dict as `routing` records each token's experts, and a filled one imposes them.

    A token near a tie may otherwise go to other experts in two models that are both right.
    """
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if routing is not None and holds_experts(module):
                hook = partial(_route, routing, name, count())
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        return model(input_ids=TOKENS, **extra)[0].float()


def distance(result, expected):
    """The relative error of the worst token."""
    return float(((result - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
