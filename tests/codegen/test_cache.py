import os
import shutil

import pytest

from numbakern.codegen import cache
from tests.support import ROOT, finish, start_python

STEP = """
import sys
sys.path.insert(0, {source!r})
import torch
from numbakern.codegen import compiler
from numbakern.optim import FusedSGD

compiled, compile_for_real = [], compiler.object_code
compiler.object_code = lambda *args: compiled.append(args) or compile_for_real(*args)
for size, lr in ((3, 0), (100_000, torch.tensor(0.1)), (77, 0.5)):
    p = torch.ones(size, requires_grad=True)
    p.grad = torch.ones(size)
    FusedSGD([p], lr=lr, weight_decay=float(lr == 0), maximize=size == 3).step()
print(len(compiled), p[0].item())
"""


def start(folder, source=ROOT, **environment):
    return start_python(
        "-c", STEP.format(source=str(source)), NUMBAKERN_CACHE_DIR=folder, **environment
    )


def test_cache_through_races_damage_edits_and_other_cpus(tmp_path):
    folder = tmp_path / "cache"
    cold = [finish(process).split() for process in [start(folder) for _ in range(4)]]
    assert {value for _, value in cold} == {"0.5"}
    # The fingerprint, the update and the step: no shape or hyperparameter compiles again.
    assert max(count for count, _ in cold) == "3"
    assert finish(start(folder)) == "0 0.5\n"

    first, second, third = folder.iterdir()
    second.write_bytes(first.read_bytes())  # another kernel's code, whole
    first.write_bytes(first.read_bytes()[:500])
    third.write_bytes(b"")
    assert finish(start(folder)) == "3 0.5\n"

    assert finish(start(folder, NUMBAKERN_CPU="", NUMBA_CPU_NAME="generic")) == "3 0.5\n"

    shutil.copytree(ROOT / "numbakern", tmp_path / "edited/numbakern")
    rule = tmp_path / "edited/numbakern/optim/sgd.py"  # a helper, in another file than the kernel
    rule.write_text(rule.read_text().replace("multiply_add(-h.lr,", "multiply_add(+h.lr,"))
    assert finish(start(folder, tmp_path / "edited")) == "3 1.5\n"


def test_kernels_run_with_nowhere_to_write(tmp_path):
    (tmp_path / "file").touch()  # nothing can be made below a file, even by root
    assert finish(start("", HOME=tmp_path / "file", XDG_CACHE_HOME="")) == "3 0.5\n"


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
