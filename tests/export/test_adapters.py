"""An adapter, merged or as llama.cpp's file, gives the logits of PEFT on the float model."""

import gguf
import numpy as np
import peft
import pytest
import torch

import numbakern
from synthetic.gguf_files import Contents, converted, original, reference_model, tiny_gguf, write
from tests.export.making import (
    FAMILIES,
    IDS,
    MERGED_ONLY,
    adapted,
    error,
    expected,
    export,
    logits,
    refusal,
    saved,
    tensors,
    types,
)

pytestmark = pytest.mark.filterwarnings("ignore")
CLOSE = 3e-4
# Those whose files have other orders, or cut a matrix. The others are long tests.
UNUSUAL = ["granitemoe", "gpt_oss", "qwen3_5_moe_text", "qwen3_next", "deepseek_v3"]
EACH = [pytest.param(n, marks=[] if n in UNUSUAL else pytest.mark.long) for n in FAMILIES]


def both_ways(source, adapter, wanted, folder):
    merged = export(source, folder / "merged.gguf", "--adapter", adapter, "--type", "F32")
    assert error(logits(merged), wanted) < CLOSE
    alone = export(source, folder / "alone.gguf", "--adapter", adapter, "--adapter-only")
    assert error(logits(source, alone), wanted) < CLOSE
    again = export(source, folder / "again.gguf", "--adapter", alone, "--type", "F32")
    assert error(logits(again), wanted) < CLOSE
    assert error(logits(source), wanted) > 100 * CLOSE


@pytest.mark.parametrize("family", EACH)
def test_each_family_takes_an_adapter(family, tmp_path, capsys):
    folder, adapter = saved(model := original(family), tmp_path / "model"), tmp_path / "adapter"
    is_latent = hasattr(model.config, "kv_lora_rank")
    wanted = expected(adapted(model, adapter, *["kv_b_proj"] * is_latent))
    assert error(logits(export(folder, tmp_path / "a.gguf", "--adapter", adapter)), wanted) < CLOSE
    source = export(folder, tmp_path / "source.gguf")
    if family not in MERGED_ONLY:
        return both_ways(source, adapter, wanted, tmp_path)
    assert error(logits(export(source, tmp_path / "b.gguf", "--adapter", adapter)), wanted) < CLOSE
    message = refusal(capsys, source, tmp_path / "c.gguf", "--adapter", adapter, "--adapter-only")
    assert f"llama.cpp's adapters do not work on blk.0.{MERGED_ONLY[family]}.weight" in message


@pytest.mark.parametrize(
    ("family", "wholes"),
    [
        ("llama", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        (
            "qwen3_5_moe_text",
            {
                "attn_qkv_gate": ("attn_qkv", "attn_gate"),
                "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
                "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
            },
        ),
    ],
)
def test_a_file_with_merged_tensors_takes_one_too(family, wholes, tmp_path):
    contents = converted(model := original(family))
    for whole, parts in wholes.items():
        rows = [contents.tensors.pop(f"blk.0.{part}.weight") for part in parts]
        contents.tensors[f"blk.0.{whole}.weight"] = torch.cat(rows, -2)
    source, wanted = write(tmp_path / "s.gguf", contents), expected(adapted(model, tmp_path / "a"))
    both_ways(source, tmp_path / "a", wanted, tmp_path)
    assert {f"blk.0.{whole}.weight.lora_b" for whole in wholes} <= {*types(tmp_path / "alone.gguf")}


def test_ranks_and_scalings_may_differ_and_routers_and_the_head_may_have_one(tmp_path):
    source = write(tmp_path / "s.gguf", converted(model := original("qwen2_moe")))
    options = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 3}, "use_rslora": True}
    targets = ["q_proj", "v_proj", "gate_proj", "up_proj", "gate", "shared_expert_gate", "lm_head"]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, **options)
    for name, param in (model := peft.get_peft_model(model, config)).named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.2)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    both_ways(source, tmp_path / "adapter", expected(model), tmp_path)


def test_a_tied_head_parts_from_the_embedding(tmp_path, capsys):
    model, adapter = original("llama", tie_word_embeddings=True), tmp_path / "adapter"
    source, out = write(tmp_path / "source.gguf", converted(model)), tmp_path / "out.gguf"
    wanted = expected(adapted(model, adapter, "lm_head"))
    assert "output.weight" in refusal(capsys, source, out, "--adapter", adapter, "--adapter-only")
    assert error(logits(export(source, out, "--adapter", adapter)), wanted) < CLOSE


@pytest.mark.parametrize(("kind", "finer"), [("Q4_K", "Q8_0"), ("Q4_0", "Q8_0"), ("Q8_0", "F16")])
def test_the_rest_keeps_its_bytes_and_a_small_change_survives(kind, finer, tmp_path):
    contents = converted(original("llama", wide=True, num_hidden_layers=1))
    contents.metadata.update({"general.alignment": 64, "general.tags": ["a"], "my.number": -3})
    source = write(tmp_path / "source.gguf", contents, kind, tensors_per_part=5)
    model = adapted(
        reference_model(source), tmp_path / "a", target_modules={"v_proj"}, lora_alpha=0.01
    )
    out = export(source, tmp_path / "out.gguf", "--adapter", tmp_path / "a")
    before, after, name = tensors(source), tensors(out), "blk.0.attn_v.weight"
    assert types(out) == types(source) | {name: finer}
    assert [n for n in before if not torch.equal(before[n].data, after[n].data)] == [name]
    change = model.get_base_model().model.layers[0].self_attn.v_proj.get_delta_weight("default")
    assert change.abs().mean() < before[name].decoded().std() / 200  # under half a step of Q8_0
    kept = ((after[name].decoded() - before[name].decoded()) * change).sum() / change.square().sum()
    assert kept.item() == pytest.approx(1, abs=0.25)
    old, new = (gguf.GGUFReader(path).fields for path in (source, out))
    for key in contents.metadata:
        assert (new[key].types, new[key].contents()) == (old[key].types, old[key].contents())


def llama_cpps_file(path, factors, types="F32", **keys):
    usual = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    return write(path, Contents(usual | keys, factors), types)


def test_a_file_of_llama_cpps_has_an_alpha_and_a_pair_for_each_tensor(tmp_path):
    contents, factors = converted(original("mixtral")), {}
    source = write(tmp_path / "source.gguf", contents)
    for stem, rank in (("attn_k", 2), ("ffn_gate_exps", 3), ("ffn_up_exps", 4)):
        *stack, rows, channels = (weight := contents.tensors[name := f"blk.1.{stem}.weight"]).shape
        a, b = (
            torch.randn(*stack, *s).half().float() / 8 for s in ((rank, channels), (rows, rank))
        )
        factors |= {f"{name}.lora_a": a, f"{name}.lora_b": b}
        contents.tensors[name] = weight + 6 / rank * b @ a
    adapter = llama_cpps_file(tmp_path / "a.GGUF", factors, "F16", **{"adapter.lora.alpha": 6.0})
    wanted = logits(write(tmp_path / "wanted.gguf", contents))
    assert error(logits(source, adapter), wanted) < CLOSE < error(logits(source), wanted) / 100
    folder = saved(original("mixtral"), tmp_path / "folder")
    for model, options in ((source, {}), (folder, {"modules_to_not_convert": ["*"]})):
        runner = numbakern.Engine(model, adapter=adapter, **options).model.runner
        assert error(runner(IDS, keep=None), wanted) < 0.01  # a file's cache is fp16


A, B = "blk.0.attn_k.weight.lora_a", "blk.0.attn_k.weight.lora_b"
GOOD = {A: torch.ones(2, 64), B: torch.ones(64, 2)}


@pytest.mark.parametrize(
    ("factors", "keys", "message"),
    [
        (GOOD, {"general.type": "model"}, "is no LoRA adapter"),
        (GOOD, {"general.architecture": "qwen2"}, "it is for qwen2, and the model is llama"),
        (GOOD, {"adapter.alora.invocation_tokens": [1]}, "aLoRA"),
        (GOOD, {"adapter.lora.alpha": "8"}, "must be a positive number"),
        ({}, {}, "it has no tensors"),
        ({B: GOOD[B]}, {}, "lora_a is missing"),
        (GOOD | {A: torch.ones(2, 32)}, {}, r"is \[64, 64\], not \[64, 2\] by \[2, 32\]"),
        (GOOD | {B: torch.ones(32, 2)}, {}, "does not fit"),
        (GOOD | {B: torch.ones(96, 2)}, {}, "has 64 rows, not 96"),
        (GOOD | {B: GOOD[B] * np.nan}, {}, "not finite"),
        (GOOD | {"blk.0.attn_norm.weight": torch.ones(64)}, {}, "no place for blk.0.attn_norm"),
        (GOOD | {B.replace("0", "7"): GOOD[B]}, {}, "no place for blk.7"),
    ],
)
def test_a_bad_adapter_file_is_refused(factors, keys, message, tmp_path):
    adapter = llama_cpps_file(tmp_path / "adapter.gguf", factors, **keys)
    with pytest.raises(ValueError, match=message):
        numbakern.Engine(tiny_gguf(tmp_path / "model.gguf"), adapter=adapter)


def test_an_adapter_file_is_never_passed_over_off_the_decoder(tmp_path, monkeypatch):
    monkeypatch.setattr("numbakern.engine.opening.is_enabled", lambda: False)
    adapter = llama_cpps_file(tmp_path / "adapter.gguf", GOOD)
    with pytest.raises(ValueError, match=r"runs only on the native decoder, but .* turned off"):
        numbakern.Engine(tiny_gguf(tmp_path / "model.gguf"), adapter=adapter)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"use_dora": True}, "the adapter has use_dora; check"),
        ({"modules_to_save": ["norm"]}, "the adapter has modules_to_save"),
        ({"target_modules": {"embed_tokens"}}, "no place for"),
        ({"init_lora_weights": True}, "changes nothing"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused(options, message, tmp_path, capsys):
    adapted(original("llama"), adapter := tmp_path / "adapter", **options)
    source = tiny_gguf(tmp_path / "model.gguf")
    assert message in refusal(capsys, source, tmp_path / "out.gguf", "--adapter", adapter)


def test_what_peft_has_merged_into_a_quantised_model_exports(tmp_path):
    model = numbakern.load(tiny_gguf(tmp_path / "model.gguf", "llama", "Q4_0"))[0]
    options = {"target_modules": {"q_proj"}, "use_dora": True, "modules_to_save": ["norm"]}
    model = adapted(model, tmp_path / "adapter", **options).merge_and_unload()
    out = export(saved(model, tmp_path / "merged"), tmp_path / "out.gguf")
    assert [types(out)[f"blk.0.attn_{part}.weight"] for part in "qk"] == ["Q8_0", "Q4_0"]
    assert error(logits(out), expected(model.dequantize())) < 0.03
