import json
import re

import pytest
import torch

import numbakern
from numbakern.cli import main
from synthetic.gguf_files import original, reference_model, tiny_gguf
from tests.export.making import adapted, export, refusal, saved


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A file, a float model with an adapter for it, and that adapter's folder."""
    folder = tmp_path_factory.mktemp("inputs")
    source = tiny_gguf(folder / "model.gguf", "llama", "Q4_0")
    return source, adapted(reference_model(source), folder / "adapter"), folder / "adapter"


def reported(text):
    lines = re.findall(r"^  (the .*?) +([\d.]+) +([\d.]+)$", text, re.MULTILINE)
    return {name: (float(loss), float(divergence)) for name, loss, divergence in lines}


@torch.no_grad()
def test_the_report_has_the_float_models_losses_and_divergences(inputs, tmp_path, capsys):
    (source, model, adapter), out = inputs, tmp_path / "new/out.gguf"
    (data := tmp_path / "d.jsonl").write_text(json.dumps({"prompt": "who", "completion": "heron"}))
    assert main(["export", *map(str, (source, out, "--adapter", adapter, "--data", data))]) == 0
    printed, encode = capsys.readouterr(), numbakern.load(source)[1].encode
    answer = encode("heron<|im_end|>")
    ids = torch.tensor(
        [encode("<|im_start|>user\nwho<|im_end|>\n<|im_start|>assistant\n") + answer]
    )
    runs = {"the model with the adapter": model, "the model": reference_model(source)}
    logs = {
        name: run(input_ids=ids).logits[0, -len(answer) - 1 : -1].log_softmax(-1)
        for name, run in (runs | {"the new file": reference_model(out)}).items()
    }
    first = logs["the model with the adapter"]
    for name, own in logs.items():
        loss, divergence = -own[range(len(answer)), answer], (first.exp() * (first - own)).sum(-1)
        wanted = loss.mean().item(), divergence.mean().item()
        assert reported(printed.out)[name] == pytest.approx(wanted, rel=2e-3, abs=2e-5)
    assert f"on {len(answer)} tokens of {data}" in printed.out
    assert "warning" not in printed.err
    assert [*out.parent.iterdir()] == [out]


def test_a_type_that_loses_the_adapter_gets_a_warning(inputs, tmp_path, capsys):
    adapted(reference_model(inputs[0]), tmp_path / "weak", lora_alpha=0.02)
    flags = "--adapter", tmp_path / "weak", "--type", "Q4_0"
    assert main(["export", *map(str, (inputs[0], tmp_path / "out.gguf", *flags))]) == 0
    printed = capsys.readouterr()
    assert "on 512 tokens of Python's manual" in printed.out
    assert "pass a finer --type" in printed.err


def test_generate_takes_llama_cpps_adapter_file(inputs, tmp_path, capsys):
    source, _, adapter = inputs
    answers, file = [], export(source, tmp_path / "a.gguf", "--adapter", adapter, "--adapter-only")
    for flags in ((), ("--adapter", adapter), ("--adapter", file)):
        capsys.readouterr()
        arguments = source, "--prompt", "who", "--max-new-tokens", 8, *flags
        assert main(["generate", *map(str, arguments)]) == 0
        answers.append(capsys.readouterr().out)
    assert answers[0] != answers[1] == answers[2]


def test_only_a_file_that_it_wrote_is_replaced_and_only_if_asked(inputs, tmp_path, capsys):
    source, _, adapter = inputs
    ours, theirs = export(source, tmp_path / "ours.gguf"), tiny_gguf(tmp_path / "theirs.gguf")
    (link := tmp_path / "link.gguf").symlink_to(ours)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "pass --overwrite" in refusal(capsys, source, ours)
    assert "the model or the adapter itself" in refusal(capsys, link, ours, "--overwrite")
    for out in (theirs, link, tmp_path):
        assert "export did not write it" in refusal(capsys, source, out, "--overwrite")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert export(source, ours, "--adapter", adapter, "--overwrite").read_bytes() != before[ours]


def test_bad_arguments_are_named_and_nothing_is_written(inputs, tmp_path, capsys):
    (source, _, adapter), out = inputs, tmp_path / "out.gguf"
    alone = "--adapter", adapter, "--adapter-only"
    (data := tmp_path / "d.jsonl").write_text('{"text": "a"}\n{"txt": "b"}')
    for flags, message in (
        (["--adapter-only"], "needs an adapter"),
        ([*alone, "--type", "Q8_0"], "use F32, F16 or BF16"),
        ([*alone, "--data", data], "nothing to compare"),
        (["--type", "Q8_0"], "use llama-quantize"),
        (["--adapter", tmp_path / "none.gguf"], "has no adapter_config.json"),
        (["--adapter", adapter / "adapter_model.safetensors"], "give the folder that PEFT saved"),
        (["--adapter", source], "is no LoRA adapter"),
        (["--data", data], "d.jsonl, line 2: it has 'txt'"),
    ):
        assert message in refusal(capsys, source, out, *flags)
    assert [*tmp_path.iterdir()] == [data]


def test_a_write_that_fails_halfway_leaves_the_older_file(tmp_path, capsys):
    folder = saved(model := original("llama"), tmp_path / "model")
    before = (out := export(folder, tmp_path / "out.gguf")).read_bytes()
    model.lm_head.weight.data[5, 5] = 1e5
    message = refusal(capsys, saved(model, folder), out, "--type", "F16", "--overwrite")
    assert "output.weight would hold 100000.0, which F16 cannot; pass --type F32" in message
    assert out.read_bytes() == before
    assert {*tmp_path.iterdir()} == {folder, out}
