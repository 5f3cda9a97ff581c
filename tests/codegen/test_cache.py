import os
import shutil

import pytest

from numbakern.codegen import cache
from numbakern.codegen.target import HOST
from tests.support import ROOT, finish, start_python

STEP = """
import sys
sys.path.insert(0, {source!r})
import torch
from numbakern.codegen import ahead
from numbakern.optim import FusedSGD

ahead.listeners.append((compiled := []).append)
for size, lr in ((3, 0), (100_000, torch.tensor(0.1)), (77, 0.5)):
    p = torch.ones(size, requires_grad=True)
    p.grad = torch.ones(size)
    FusedSGD([p], lr=lr, weight_decay=float(lr == 0), maximize=size == 3).step()
    first = len(compiled) if size == 3 else first
print(bool(first), len(compiled) - first, p[0].item())
"""
COMPILED, CACHED = "True 0 0.5\n", "False 0 0.5\n"


def start(folder, source=ROOT, **environment):
    return start_python(
        "-c", STEP.format(source=str(source)), NUMBAKERN_CACHE_DIR=folder, **environment
    )


@pytest.mark.slow
def test_cache_through_races_damage_edits_and_other_cpus(tmp_path):
    folder = tmp_path / "cache"
    cold = [finish(process) for process in [start(folder) for _ in range(4)]]
    assert COMPILED in cold
    assert set(cold) <= {COMPILED, CACHED}  # no shape or hyperparameter compiles again
    assert finish(start(folder)) == CACHED

    first, second, third, *_ = files = sorted(folder.iterdir())
    second.write_bytes(first.read_bytes())  # another kernel's code, whole
    first.write_bytes(first.read_bytes()[:500])
    third.write_bytes(b"")
    assert finish(start(folder, NUMBA_DISABLE_JIT=1)) == COMPILED
    assert finish(start(folder)) == CACHED
    assert sorted(folder.iterdir()) == files

    assert finish(start(folder, NUMBAKERN_CPU="", NUMBA_CPU_NAME="generic")) == COMPILED


@pytest.mark.skipif(not HOST.is_x86, reason="it names a level of x86")
@pytest.mark.slow
def test_a_cache_for_one_level_serves_any_cpu_that_has_it(tmp_path):
    assert finish(start(tmp_path, NUMBAKERN_CPU="sse2")) == COMPILED
    assert finish(start(tmp_path, NUMBAKERN_CPU="sse2", NUMBA_CPU_NAME="generic")) == CACHED


@pytest.mark.slow
def test_each_zipped_version_runs_its_own_code(tmp_path):
    edits = {
        "optim/rules/sgd.py": ("multiply_add(-h.lr,", "multiply_add(+h.lr,", "1.5"),
        "codegen/formulas.py": ("add(builder, *values)", "add(builder, *values[:1] * 3)", "-0.25"),
        "_version.py": ('= "', '= "1', "0.5"),
    }
    finish(start(tmp_path / "cache"))
    for number, (file, (old, new, result)) in enumerate(edits.items()):
        package = shutil.copytree(ROOT / "numbakern", tmp_path / f"{number}/numbakern")
        source = (package / file).read_text().replace(old, new)
        (package / file).write_text(source)
        archive = shutil.make_archive(package.parent, "zip", package.parent)
        assert finish(start(tmp_path / "cache", archive)) == f"True 0 {result}\n"


@pytest.mark.slow
def test_kernels_run_with_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()  # nothing can be made below a file, even by root
    assert finish(start("", HOME=tmp_path / "file", XDG_CACHE_HOME="")) == COMPILED


@pytest.fixture
def small_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    return tmp_path


def test_the_least_recently_used_code_goes_first(small_cache):
    (small_cache / "notes.txt").write_bytes(bytes(9000))
    for age, name in enumerate("abc"):
        cache.write(name, bytes(1000))
        os.utime(small_cache / f"{name}.kernel", (age, age))
    assert cache.read("a") == bytes(1000)
    cache.write("d", bytes(1000))
    assert sorted(path.stem for path in small_cache.iterdir()) == ["a", "c", "d", "notes"]
