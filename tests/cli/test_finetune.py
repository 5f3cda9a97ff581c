import json
import re
import signal

import peft
import pytest
import torch
from safetensors.torch import load_file

import numbakern
from numbakern.cli import main
from numbakern.finetuning import trainer
from numbakern.finetuning.folder import RECORD, RunFolder
from numbakern.finetuning.progress import Progress
from synthetic.gguf_files import original, reference_model, tiny_gguf
from synthetic.models import tiny_model, tiny_tokenizer
from tests.export import making
from tests.support import start_python

ROWS = [{"prompt": "n" * number, "completion": "heron" + "!" * (number % 3)} for number in range(9)]
WEIGHTS = "adapter_model.safetensors"
SHORT = ("--steps", "5", "--batch-size", "3", "--held-out", "2", "--learning-rate", "0.01")


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(autouse=True)
def this_process_stays_as_it_is(monkeypatch):
    monkeypatch.setattr("numbakern.cli.finetune.give_back_freed_memory", lambda: None)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model = tiny_gguf(folder / "model.gguf", "qwen2_moe", "Q8_0")
    return model, write_rows(folder / "data.jsonl", ROWS)


def finetune(*arguments):
    return main(["finetune", *map(str, arguments)])


def record(out):
    return json.loads((out / RECORD).read_text())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def are_same_runs(first, second):
    weights = [load_file(out / WEIGHTS) for out in (first, second)]
    is_same = all(torch.equal(tensor, weights[1][name]) for name, tensor in weights[0].items())
    return is_same and record(first) == record(second)


def test_a_run_of_one_step_learns(inputs, tmp_path):
    assert finetune(*inputs, tmp_path / "out", "--batch-size", 16) == 0
    weights = load_file(tmp_path / "out" / WEIGHTS)
    assert any(tensor.any() for name, tensor in weights.items() if "lora_B" in name)


def test_the_model_learns_its_answer_and_the_losses_are_the_float_models(inputs, tmp_path, capsys):
    rows = [{"prompt": "who", "completion": "heron"}, {"prompt": "a" * 40, "completion": "he"}]
    flags = "--epochs", 15, "--learning-rate", 0.01, "--rank", 4
    held_out, out = write_rows(tmp_path / "held.jsonl", rows), tmp_path / "out"
    assert finetune(*inputs, out, "--held-out-file", held_out, *flags, "--batch-size", 9) == 0
    tokenizer, total, count = numbakern.load(inputs[0])[1], {"before": 0, "after": 0}, 0
    adapted = peft.PeftModel.from_pretrained(reference_model(inputs[0]), out)
    for row in rows:
        asked = f"<|im_start|>user\n{row['prompt']}<|im_end|>\n<|im_start|>assistant\n"
        prompt, answer = map(tokenizer.encode, (asked, f"{row['completion']}<|im_end|>"))
        ids, labels = (torch.tensor([start + answer]) for start in (prompt, [-100] * len(prompt)))
        count += len(answer)
        total["after"] += adapted(ids, labels=labels).loss.item() * len(answer)
        with adapted.disable_adapter():
            total["before"] += adapted(ids, labels=labels).loss.item() * len(answer)
    printed = capsys.readouterr().out
    for when, loss in total.items():
        assert record(out)[f"loss_{when}"] == pytest.approx(loss / count, rel=0.03)
        assert f"held-out loss {when}: {record(out)[f'loss_{when}']:.4f}" in printed
    assert sorted(path.name for path in out.iterdir()) == ["adapter_config.json", WEIGHTS, RECORD]
    trained = [name for name, tensor in load_file(out / WEIGHTS).items() if tensor.any()]
    assert len(trained) == 2 * 2 * (4 + 2 + 3)  # attention, the experts and the shared one
    assert main(["generate", str(inputs[0]), "--adapter", str(out), "--prompt", "nnn"]) == 0
    assert capsys.readouterr().out.startswith("heron")


def test_the_passes_of_a_batch_add_up_to_its_gradient(inputs, tmp_path, monkeypatch):
    found = []

    def keep(self, *_, model, **__):
        found.append(torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]))

    monkeypatch.setattr(Progress, "on_pre_optimizer_step", keep)
    for tokens in (1024, 1):
        monkeypatch.setattr(trainer, "PASS_TOKENS", tokens)
        assert finetune(*inputs, tmp_path / str(tokens), "--steps", 1) == 0
    assert (found[0] - found[1]).norm() < 1e-3 * found[0].norm()


@pytest.mark.parametrize("step", [4, 5])  # within the second epoch, and the last
def test_a_run_that_ctrl_c_stopped_ends_as_one_that_was_not(step, inputs, tmp_path, monkeypatch):
    def interrupt(self, args, state, *_, **__):
        if state.global_step + 1 == step:
            signal.raise_signal(signal.SIGINT)

    assert finetune(*inputs, tmp_path / "whole", *SHORT) == 0
    out = tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "on_step_begin", interrupt)
        assert finetune(*inputs, out, *SHORT) == 130
    assert record(out)["step"] == step
    assert (out / WEIGHTS).exists()
    (cut := out / ".checkpoints/checkpoint-9").mkdir()  # as a kill during a save leaves it
    (cut / "trainer_state.json").write_text('{"global_step": 9')
    taken = []
    monkeypatch.setattr(Progress, "on_step_begin", lambda *_, **__: taken.append(1))
    assert finetune(*inputs, out, *SHORT) == 0
    assert len(taken) == 5 - step
    assert are_same_runs(out, tmp_path / "whole")


@pytest.mark.slow
def test_a_run_that_was_killed_goes_on_from_its_last_save(inputs, tmp_path, capsys):
    code = """if True:
        import os, sys
        from numbakern.cli import main
        from numbakern.finetuning.progress import Progress
        Progress.on_step_begin = lambda _, a, s, *b, **c: s.global_step == 3 and os._exit(9) or None
        main(sys.argv[1:])"""
    flags = *SHORT, "--save-every", 0
    child = start_python("-c", code, "finetune", *inputs, tmp_path / "out", *flags, CI=1)
    assert child.wait() == 9, child.communicate()
    assert finetune(*inputs, tmp_path / "out", *SHORT) == 0
    assert "going on after step 3 of 5" in capsys.readouterr().out
    assert finetune(*inputs, tmp_path / "whole", *SHORT) == 0
    assert are_same_runs(tmp_path / "out", tmp_path / "whole")


def test_a_folder_is_only_for_the_run_that_made_it(inputs, tmp_path, capsys):
    (model, data), out = inputs, tmp_path / "out"
    assert finetune(model, data, out, "--steps", 1) == 0
    (out / "notes.txt").write_text("mine")
    before, other = contents(out), tiny_gguf(tmp_path / "other.gguf", "qwen2_moe", "Q4_0")
    for arguments, message in (
        ((model, data, out, "--steps", 2), "holds a run with --steps 1; give that run's"),
        ((other, data, out, "--steps", 1), "another MODEL"),
        ((model, write_rows(tmp_path / "d.json", ROWS[1:]), out, "--steps", 1), "another DATA"),
        ((model, data, tmp_path), "not a folder that finetune made"),
        ((model, data, out / "notes.txt"), "not a folder that finetune made"),
    ):
        assert finetune(*arguments) == 1
        assert message in capsys.readouterr().err
        assert contents(out) == before
    assert finetune(model, data, out, "--steps", 1) == 0
    assert "finished already" in capsys.readouterr().out
    assert contents(out) == before
    with RunFolder(out).held(record(out)["recipe"]):
        assert finetune(model, data, out, "--steps", 1) == 1
    assert "another run is writing" in capsys.readouterr().err


def test_bad_input_is_named_and_nothing_is_written(inputs, tmp_path, capsys):
    (model, data), bad = inputs, write_rows(tmp_path / "bad.jsonl", [*ROWS, {"prompt": "a"}])
    for arguments, message in (
        ((bad,), "bad.jsonl, line 10: it has 'prompt'; give it"),
        ((data, "--held-out-file", bad), "bad.jsonl, line 10"),
        ((data, "--max-tokens", 28), "data.jsonl, line 6: it has 30 tokens"),
        ((data, "--max-tokens", 20000), "the model's context is 16384"),
        ((data, "--held-out", 9), "can spare only 8"),
    ):
        assert finetune(model, arguments[0], tmp_path / "out", *arguments[1:]) == 1
        assert message in capsys.readouterr().err
    for flag, value in {"--rank": 0, "--learning-rate": "nan", "--epochs": -1}.items():
        with pytest.raises(SystemExit, match="2"):
            finetune(*inputs, tmp_path / "out", flag, value)
        assert f"{flag}: {value} must be above 0" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_run_that_diverges_saves_no_adapter(inputs, tmp_path, capsys):
    assert finetune(*inputs, tmp_path, "--learning-rate", 1e30, "--steps", 9) == 1
    assert "lower --learning-rate" in capsys.readouterr().err
    assert not (tmp_path / WEIGHTS).exists()
    assert finetune(*inputs, tmp_path, "--steps", 1) == 0


@pytest.mark.long
@pytest.mark.parametrize("family", making.FAMILIES)
def test_each_family_goes_from_a_file_to_a_file(family, inputs, tmp_path, capsys):
    folder, out = making.saved(original(family), tmp_path / "model"), tmp_path / "adapter"
    source = making.export(folder, tmp_path / "source.gguf", "--type", "Q8_0")
    assert (
        finetune(source, inputs[1], out, "--held-out-file", inputs[1], *SHORT[:4], *SHORT[6:]) == 0
    )
    assert all(tensor.any() for tensor in load_file(out / WEIGHTS).values())
    flags = source, tmp_path / "out.gguf", "--adapter", out, "--data", inputs[1]
    assert main(["export", *map(str, flags)]) == 0
    loss = float(re.search(r"the new file +(\S+)", capsys.readouterr().out)[1])
    assert loss == pytest.approx(record(out)["loss_after"], rel=0.03)
    assert loss < 0.9 * record(out)["loss_before"]


@pytest.mark.parametrize("kind", ["mixtral", "gpt2"])
def test_a_float_folder_trains_on_text(kind, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "w2"})
    for part in (tiny_model(kind, torch.bfloat16), tokenizer):
        part.save_pretrained(tmp_path / "model")
    data = write_rows(tmp_path / "d.jsonl", [{"text": f"w{n} w5 w6 w7"} for n in range(30, 39)])
    assert finetune(tmp_path / "model", data, tmp_path / "out", *SHORT) == 0
    assert record(tmp_path / "out")["loss_after"] < 0.95 * record(tmp_path / "out")["loss_before"]
