"""PEFT's adapters do what they do on the float model, or are refused before any training."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from numbakern import Int8Linear
from numbakern.cli import main
from numbakern.integrations.transformers import quantize_model
from synthetic.gguf_files import tiny_gguf
from synthetic.models import TOKENS, distance, outputs, rounded, tiny_config, tiny_model
from tests.finetuning.pairs import FORMS, error, logits, pair, trainable


def adapted(model, **options):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(TOKENS).logits.square().mean().backward()
        optimizer.step()
    return model


def classifier():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny_config("llama")).eval()


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (classifier, {"task_type": "SEQ_CLS"}),
        (lambda: tiny_model("llama"), {"modules_to_save": ["lm_head"]}),
        (lambda: tiny_model("llama", tie_word_embeddings=True), {"modules_to_save": ["lm_head"]}),
        (lambda: tiny_model("mixtral"), {"modules_to_save": ["mlp"]}),
        (lambda: tiny_model("gpt2"), {"target_modules": ["c_attn"], "modules_to_save": ["c_fc"]}),
    ],
    ids=["score", "head", "tied head", "experts", "Conv1D"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_modules_to_save_train_and_load(build, options, tmp_path):
    theirs = trained(adapted(rounded(build()), **options))
    ours = trained(adapted(quantize_model(build()), **options))
    assert trainable(ours) == trainable(theirs)
    routing = {}
    expected = outputs(theirs, routing)
    assert distance(outputs(ours, routing), expected) < 1e-4
    for model in (theirs, ours):
        model.save_pretrained(tmp_path)
        again = peft.PeftModel.from_pretrained(quantize_model(build()), tmp_path)
        assert distance(outputs(again, routing), expected) < 1e-4


def test_an_adapter_whose_saved_head_is_int8_loads(tmp_path):
    model = adapted(quantize_model(classifier()), task_type="SEQ_CLS")
    model.save_pretrained(tmp_path)
    file, name = tmp_path / "adapter_model.safetensors", "base_model.model.score"
    tensors = {k: v.clone() for k, v in load_file(file).items() if k != f"{name}.weight"}
    save_file(tensors | model.score.original_module.state_dict(prefix=f"{name}."), file)
    again = peft.PeftModel.from_pretrained(quantize_model(classifier()), tmp_path)
    assert torch.equal(outputs(again), outputs(model))


def test_after_a_refusal_another_adapter_can_be_added():
    model, theirs = quantize_model(tiny_model("qwen3_moe")), tiny_model("qwen3_moe")
    with pytest.raises(ValueError, match="not found in the base model"):
        model.add_adapter(peft.LoraConfig(target_modules=["nothing"]))
    for one in (model, theirs):
        one.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert trainable(model) == trainable(theirs)


def test_experts_left_in_float_take_adapters():
    model = quantize_model(tiny_model("qwen3_moe"), modules_to_not_convert=["experts"])
    theirs = adapted(tiny_model("qwen3_moe"), target_modules="all-linear")
    assert trainable(adapted(model, target_modules="all-linear")) == trainable(theirs)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_initialisation_that_rewrites_weights_is_named(start):
    with pytest.warns(UserWarning, match=f"init_lora_weights='{start}' rewrites.*become float"):
        adapted(quantize_model(tiny_model("llama")), init_lora_weights=start)


@pytest.mark.parametrize("form", FORMS)
def test_loftq_starts_as_on_the_float_model(form, tmp_path, monkeypatch):
    def loftq_init(weight, reduced_rank, **_):  # PEFT's needs bitsandbytes
        coarse = (weight.detach() * 16).round() / 16
        a = (weight.detach() - coarse)[:reduced_rank].clone()
        return coarse, a, torch.eye(len(weight), reduced_rank)

    def started(model):
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"])
        config.init_lora_weights = "loftq"  # the constructor would ask for SciPy
        config.loftq_config = vars(peft.LoftQConfig())
        return peft.get_peft_model(model, config)

    monkeypatch.setattr(peft.tuners.lora.layer, "loftq_init", loftq_init)
    with pytest.warns(UserWarning, match="init_lora_weights='loftq' rewrites.*become float"):
        ours, theirs = map(started, pair(form, tmp_path))
    assert trainable(ours) == trainable(theirs)
    assert error(logits(ours), logits(theirs)) < 5e-4


@pytest.mark.parametrize(
    "options",
    [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": "all-linear"}, {"use_dora": True}],
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_quantize_model_leaves_adapters_float_and_trainable(options, is_wrapped):
    model = adapted(tiny_model("qwen3_moe"), **options)
    before, routing = trainable(model), {}
    original = outputs(model, routing)
    quantize_model(model if is_wrapped else model.get_base_model())
    assert trainable(model) == before
    assert isinstance(
        model.base_model.model.model.layers[0].self_attn.q_proj.base_layer, Int8Linear
    )
    assert distance(outputs(model, routing).flatten(), original.flatten()) < 0.06
    trained(model)
    assert all(model.get_parameter(name).grad is not None for name in before)


@pytest.mark.parametrize("form", FORMS)
def test_peft_counts_the_float_models_parameters(form, tmp_path):
    ours, theirs = map(adapted, pair(form, tmp_path, "granitemoe"))
    assert ours.get_nb_trainable_parameters() == theirs.get_nb_trainable_parameters()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "options", [{"modules_to_save": ["lm_head", "experts"]}, {"trainable_token_indices": [3]}]
)
def test_what_turns_float_is_not_lost_to_low_cpu_mem_usage(options, form, tmp_path):
    ours, theirs = pair(form, tmp_path, "mixtral")
    (theirs := trained(adapted(theirs, **options))).save_pretrained(tmp_path / "adapter")
    ours = peft.PeftModel.from_pretrained(ours, tmp_path / "adapter", low_cpu_mem_usage=True)
    assert error(logits(ours), logits(theirs)) < 5e-4


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_way_of_saving_puts_frozen_weights_into_an_adapters_file(form, tmp_path):
    model, _ = pair(form, tmp_path)
    model.add_adapter(peft.LoraConfig(target_modules=["lm_head"]))
    model.save_pretrained(tmp_path / "a")
    adapted(pair(form, tmp_path)[0]).save_pretrained(tmp_path / "b", save_embedding_layers=True)
    for name in "ab":
        keys = load_file(tmp_path / name / "adapter_model.safetensors")
        assert keys
        assert all("lora_" in key or key.endswith("embed_tokens.weight") for key in keys)


@pytest.mark.parametrize(
    ("layers", "content", "cause"),
    [
        (1, None, "missing adapter keys"),
        (3, None, "unexpected adapter keys"),
        (2, b"junk", "adapter_model.safetensors: its header"),
        (2, b"", "has no adapter_model"),
    ],
)
def test_a_command_refuses_an_adapter_that_does_not_fit(layers, content, cause, tmp_path, capsys):
    adapted(pair("int8", tmp_path, num_hidden_layers=layers)[1]).save_pretrained(tmp_path)
    if content is not None:
        (file := tmp_path / "adapter_model.safetensors").unlink()
        if content:
            file.write_bytes(content)
    model = tiny_gguf(tmp_path / "model.gguf", types="Q8_0")
    assert main(["generate", str(model), "--prompt", "a", "--adapter", str(tmp_path)]) == 1
    assert cause in capsys.readouterr().err
