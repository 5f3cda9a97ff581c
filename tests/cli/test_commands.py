import json

import pytest
import torch
from transformers import PreTrainedModel

from numbakern.benchmark import layers, suites
from numbakern.cli import info, main, warmup
from numbakern.runtime import machine
from tests.support import finish, start_python
from tests.tiny_models import tiny_model, tiny_tokenizer


@pytest.fixture
def source(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "float")
    tiny_model("mixtral").save_pretrained(tmp_path / "float")
    return str(tmp_path / "float")


def test_quantize_then_generate(source, tmp_path, capsys):
    out, answers = str(tmp_path / "int8"), []
    assert main(["quantize", source, out]) == 0
    for model in (source, out):
        capsys.readouterr()
        assert main(["generate", model, "--prompt", "w5 w6 w7", "--max-new-tokens", "5"]) == 0
        answer, report = capsys.readouterr()
        answers.append(answer.split())
        assert "5 new tokens at" in report
    assert answers[0] == answers[1]
    assert len(answers[0]) == 5


def test_nothing_is_overwritten_unasked(source, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    (out / "thesis.tex").touch()
    for arguments, message in (
        ([out], "--overwrite"),
        ([out, "--overwrite"], "does not hold a model"),
        ([source, "--overwrite"], "float model itself"),
    ):
        assert main(["quantize", source, *map(str, arguments)]) == 1
        assert message in capsys.readouterr().err
    (out / "config.json").touch()
    assert main(["quantize", source, str(out), "--overwrite"]) == 0
    assert (out / "model.safetensors").exists()


def test_an_interrupted_run_leaves_nothing(source, tmp_path, monkeypatch):
    save = PreTrainedModel.save_pretrained

    def interrupted(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", interrupted)
    assert main(["quantize", source, str(tmp_path / "out")]) == 130
    assert [path.name for path in tmp_path.iterdir()] == ["float"]


def test_errors_are_plain(tmp_path, capsys):
    assert main(["generate", str(tmp_path), "--prompt", "hello"]) == 1
    assert capsys.readouterr().err.startswith(
        f"numbakern: {tmp_path} is not a folder with a config.json"
    )
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model"])


def test_info_runs_as_a_module():
    output = finish(start_python("-m", "numbakern", "info"))
    assert all(word in output for word in ("instructions:", "threading layer:", "cache:"))


@pytest.mark.parametrize(
    ("threads", "facts", "message"),
    [
        (1, {}, "torchrun sets OMP_NUM_THREADS=1"),
        (9, {}, "9 threads share the 4 cores"),
        (4, {"numa_nodes": 2}, "2 NUMA nodes"),
        (4, {"openmp_libraries": ["libgomp", "libiomp5"]}, "pools compete"),
    ],
)
def test_info_warns_of_what_costs_speed(threads, facts, message, monkeypatch, set_threads):
    monkeypatch.setenv("LOCAL_RANK", "0")
    for name, value in (
        {"usable_cores": 4, "numa_nodes": 1, "openmp_libraries": []} | facts
    ).items():
        monkeypatch.setattr(machine, name, lambda value=value: value)
    set_threads(threads)
    assert message in next(info.warnings())


def test_warmup_leaves_nothing_to_compile(tmp_path, monkeypatch):
    assert main(["warmup"]) == 0
    code = """if True:
        import torch, numbakern
        numbakern.codegen.compiler.object_code = None
        layers = numbakern.Int8Linear(8, 8), numbakern.moe.MoEFeedForward(8, 8, 4, 2)
        model = torch.nn.Sequential(*layers).bfloat16()
        model(torch.ones(3, 8, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
        numbakern.optim.FusedAdamW(model.parameters(), master_weights=True, max_grad_norm=1).step()
    """
    finish(start_python("-c", code))
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(warmup, "_JOBS", {"optim": lambda: [warmup.step_kernel]})
    assert main(["warmup"]) == 1


def test_bench_writes_a_table_json_and_a_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(layers.SHAPES, "Tiny", layers.Shape(128, 128, 4, 2))
    monkeypatch.setattr(layers, "COLD_BYTES", 1)
    races = [
        suites.optimizer_race(suites.BY_SIZE, 3, 999, 0.01, torch.float32),
        *suites.layer_races("Tiny", (1, 8), 0.01),
    ]
    monkeypatch.setattr(suites, "tour", lambda: races)
    assert (
        main(["bench", "--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]) == 0
    )
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert all(
        row["seconds"] > 0 and (row["contender"] == "limit" or row["error"] < 0.03)
        for row in results
    )
    assert "torch fused" in capsys.readouterr().out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert main(["bench", "--plot", str(tmp_path / "a.doc")]) == 1
