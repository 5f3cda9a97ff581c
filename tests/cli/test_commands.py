import json
import os

import pytest
import torch

from numbakern.cli import bench, info, main, warmup
from numbakern.runtime import machine
from numbakern.speedtest import layers, models, suites
from synthetic.gguf_files import FAMILIES, NEWER_FILES, tiny_gguf
from synthetic.models import tiny_model, tiny_tokenizer
from tests.support import finish, start_python


def test_info_says_which_path_a_model_takes(tmp_path, capsys):
    for changes, path in (({}, "the native decoder"), ({"odd": 1}, "know the setting odd")):
        for part in (tiny_model("mixtral", **changes), tiny_tokenizer()):
            part.save_pretrained(tmp_path)
        assert main(["info", str(tmp_path)]) == 0
        assert path in capsys.readouterr().out


def test_an_idle_openmp_library_that_loading_brings_is_no_pool(tmp_path, capsys, monkeypatch):
    libraries, load = ["libgomp"], info.load
    monkeypatch.setattr(machine, "openmp_libraries", lambda: libraries)
    monkeypatch.setattr(info, "load", lambda *given: libraries.append("idle") or load(*given))
    tiny_model("mixtral").save_pretrained(tmp_path)
    assert main(["info", str(tmp_path)]) == 0
    assert len(libraries) == 2
    assert "pools" not in capsys.readouterr().out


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


@pytest.mark.slow
def test_warmup_leaves_nothing_to_compile(tmp_path, monkeypatch):
    assert main(["warmup"]) == 0
    code = """if True:
        import torch, numbakern
        numbakern.codegen.ahead.listeners.append(print)
        layers = numbakern.Int8Linear(8, 8), numbakern.moe.MoEFeedForward(8, 8, 4, 2)
        model = torch.nn.Sequential(*layers).bfloat16()
        model(torch.ones(3, 8, dtype=torch.bfloat16, requires_grad=True)).sum().backward()
        numbakern.optim.FusedAdamW(model.parameters(), master_weights=True, max_grad_norm=1).step()
    """
    assert finish(start_python("-c", code)) == ""
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(warmup, "_JOBS", {"optim": (list, None)})
    assert main(["warmup"]) == 1


@pytest.mark.slow
def test_warmup_of_a_model_leaves_nothing_to_compile_for_it(tmp_path):
    path = tiny_gguf(tmp_path / "a.gguf", "qwen2_moe", "Q8_0", num_hidden_layers=1)
    cache = {"NUMBAKERN_CACHE_DIR": tmp_path / "cache"}
    finish(start_python("-m", "numbakern", "warmup", path, **cache))
    code = """if True:
        import sys, torch, numbakern
        numbakern.codegen.ahead.listeners.append(print)
        engine, (model, _) = numbakern.Engine(sys.argv[1]), numbakern.load(sys.argv[1])
        engine.generate(["a", "a b c", "Hello " * 1500], max_new_tokens=3, top_p=0.9)
        model.generate(torch.tensor([[5, 6, 7]] * 2), max_new_tokens=3)
    """
    assert finish(start_python("-c", code, path, **cache)) == ""


@pytest.mark.slow
def test_a_rehearsal_of_any_family_compiles_and_calls_nothing(tmp_path):
    paths = [tiny_gguf(tmp_path / f"{name}.gguf", name) for name in {*FAMILIES, *NEWER_FILES}]
    code = """if True:
        import sys, numbakern
        from numbakern.codegen import ahead

        class Enough(Exception):
            pass

        def rehearse():
            for decoder in decoders:
                decoder.rehearse()
            raise Enough

        decoders = [numbakern.Engine(path).model.runner for path in sys.argv[1:]]
        ahead.listeners.append(print)
        try:
            ahead.compile_ahead(rehearse, 1)
        except Enough:
            print("rehearsed")
    """
    cache = {"NUMBAKERN_CACHE_DIR": tmp_path / "cache"}
    assert finish(start_python("-c", code, *paths, **cache)) == "rehearsed\n"


def test_more_threads_than_cores_get_a_share_of_them():
    assert 0 < machine.share_of_cores(4 * os.cpu_count()) < 0.5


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
    monkeypatch.setattr(bench, "share_of_cores", lambda _: 0.5)
    assert main(["bench"]) == 0
    assert "too busy for these ratios" in capsys.readouterr().out
    assert main(["bench", "--plot", str(tmp_path / "a.doc")]) == 1


@pytest.mark.parametrize("changes", [{}, {"odd": 1}], ids=["decoder", "modules"])
def test_bench_measures_a_model(changes, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(models, "SECONDS", 0.01)
    tiny_model("qwen2_moe", max_position_embeddings=1024, **changes).save_pretrained(tmp_path)
    files = ["--json", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.png")]
    assert main(["bench", str(tmp_path), *files]) == 0
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert {row["case"] for row in results} == {"decode at 0", "decode at 512", "prompt of 512"}
    assert all(row["seconds"] > 0 for row in results)
    assert ("limit" in {row["contender"] for row in results}) == (not changes)
    assert "tokens/s" in capsys.readouterr().out
