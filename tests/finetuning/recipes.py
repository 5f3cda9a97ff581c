"""Ways to adapt a model: each of LoRA's options and initialisations, and PEFT's other methods."""

from functools import partial

import peft
import torch
from peft.tuners import lora
from peft.tuners.lora.corda import preprocess_corda

from synthetic.models import TOKENS

TARGETS = ["q_proj", "v_proj", "down_proj"]
CAUSAL = {"task_type": "CAUSAL_LM"}


def adapt(model, kind=peft.LoraConfig, prepare=None, finish=None, **options):
    if "target_modules" in kind.__dataclass_fields__:
        options.setdefault("target_modules", TARGETS)
    torch.manual_seed(0)
    config = kind(**options)
    if prepare:
        prepare(model, config)
    model = peft.get_peft_model(model, config)
    if finish:
        finish(model)
    return model


def _run(model):
    return lambda: model(TOKENS[:1])


def _train(model):
    return lambda: model(TOKENS, labels=TOKENS).loss.backward()


def _eva(model):
    batches = [{"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}] * 2
    peft.initialize_lora_eva_weights(model, batches, show_progress_bar=False)


def _second_adapter(model):
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["q_proj", "k_proj"]))
    model.base_model.set_adapter(["default", "other"])


BOTH_ENDS = ["embed_tokens", "lm_head"]
LORA = {
    "plain": {},
    "all-linear": {"target_modules": "all-linear"},
    "regex": {"target_modules": r".*\.(k|o)_proj", "exclude_modules": r".*\.0\..*"},
    "patterns": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True},
    "one layer": {"layers_to_transform": [1], "layers_pattern": "layers"},
    "dropout": {"lora_dropout": 0.2, "finish": lambda model: model.train()},
    "biases": {"bias": "all", "lora_bias": True},
    "own biases": {"bias": "lora_only"},
    "dora": {"use_dora": True},
    "alora": {"alora_invocation_tokens": TOKENS[0, 3:5].tolist(), **CAUSAL},
    "qalora": {"use_qalora": True},
    "velora": {"velora_config": {}},
    "monteclora": {"monteclora_config": lora.MontecloraConfig()},
    "kasa": {"kasa_config": lora.KasaConfig()},
    "bdlora": {
        "use_bdlora": lora.BdLoraConfig(["down_proj"], ["q_proj", "v_proj"], nblocks=2),
    },
    "replication": {"layer_replication": [(0, 2), (1, 2)]},
    "two adapters": {"finish": _second_adapter},
    "parameter": {"target_modules": ["q_proj"], "target_parameters": ["v_proj.weight"]},
    "head": {"target_modules": ["lm_head"]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "both ends": {"target_modules": BOTH_ENDS, "ensure_weight_tying": True},
    "saved head": {"modules_to_save": ["lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved ends": {"modules_to_save": BOTH_ENDS, "ensure_weight_tying": True},
    "tokens": {"trainable_token_indices": TOKENS[0, :4].tolist()},
    "resized": {"prepare": lambda model, _: model.resize_token_embeddings(400)},
    "k-bit": {"prepare": lambda model, _: peft.prepare_model_for_kbit_training(model)},
    "unfrozen block": {"finish": lambda model: model.model.model.layers[1].mlp.requires_grad_()},
    "unfrozen weight": {
        "finish": lambda model: model.model.model.layers[0].mlp.up_proj.weight.requires_grad_()
    },
    **{
        f"start {start}": {"init_lora_weights": start}
        for start in (False, "gaussian", "olora", "pissa", "orthogonal", "mica")
    },
    "start nora": {"init_lora_weights": "nora"},
    "start eva": {"init_lora_weights": "eva", "eva_config": lora.EvaConfig(), "finish": _eva},
    "start corda": {
        "init_lora_weights": "corda",
        "corda_config": lora.config.CordaConfig(),
        "prepare": lambda model, config: preprocess_corda(model, config, _run(model)),
    },
    "start astra": {
        "init_lora_weights": "astra",
        "astra_config": lora.AstraConfig(),
        "prepare": lambda model, config: lora.preprocess_astra(model, config, _run(model)),
    },
    "start lora_ga": {
        "init_lora_weights": "lora_ga",
        "lora_ga_config": lora.LoraGAConfig(),
        "prepare": lambda model, config: peft.preprocess_loraga(model, config, _train(model)),
    },
}
VIRTUAL = {"num_virtual_tokens": 3, **CAUSAL}
METHODS = {
    "AdaLora": {"total_step": 10},
    "AdaptionPrompt": {"adapter_len": 2, "adapter_layers": 1, "target_modules": None, **CAUSAL},
    "Frod": {"progressbar": False},
    "Shadow": {"target_modules": None, **CAUSAL},
    "C3A": {"block_size": 16},
    "Cartridge": VIRTUAL,
    "FourierFT": {"n_frequency": 50},
    "IA3": {"feedforward_modules": ["down_proj"]},
    "LNTuning": {"target_modules": ["input_layernorm", "v_proj"]},
    "Miss": {"r": 8},
    "OSF": {"effective_rank": 8},
    "PrefixTuning": VIRTUAL,
    "PromptEncoder": {"encoder_hidden_size": 8, **VIRTUAL},
    "PromptTuning": {"prompt_tuning_init": "SAMPLE_VOCAB", **VIRTUAL},
    "Road": {"group_size": 16},
    "Shira": {"r": 2},
    "TrainableTokens": {"target_modules": ["embed_tokens"], "token_indices": [TOKENS[0, 0].item()]},
    "VBLoRA": {"vector_length": 16},
    "WaveFT": {"n_frequency": 50},
}
METHODS |= {
    name: {}
    for name in """Beft BOFT Deft Delora Glora Gralora Hira HRA Lily LoHa LoKr OFT Paca Peanut
    Psoft Pvera RandLora Supertuning TinyLora UniLora Vera""".split()  # noqa: SIM905
}
RECIPES = {name: partial(adapt, **options) for name, options in LORA.items()} | {
    name: partial(adapt, kind=getattr(peft, f"{name}Config"), **options)
    for name, options in METHODS.items()
}
