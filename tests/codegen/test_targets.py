"""Every kind of CPU: run if this machine can, and otherwise compiled."""

import pytest

from numbakern.codegen import target
from numbakern.codegen.target import LEVELS, TARGET, runs_here
from tests.support import IS_LONG, finish, run_python, start_python

pytestmark = pytest.mark.slow

KERNEL_TESTS = [
    "tests/codegen/test_vocabulary.py",
    "tests/optim/test_properties.py",
    "tests/moe/test_properties.py",
    "tests/quantized/test_properties.py",
    "tests/quantized/test_tile.py",
    "tests/quantized/test_formats.py",
    "tests/decoder/test_properties.py",
    "tests/runtime/guarded.py",
    *(f"tests/optim/test_{name}.py" for name in ("blocks", "rules", "sparse") if IS_LONG),
]
# Between them these take each CPU's own ways of gathering and multiplying codes.
FORMATS = "all" if IS_LONG else "Q4_K Q6_K IQ4_NL IQ2_S"
INSTRUCTIONS = {
    "avx512-vnni": ["vpdpwssd", "vpdpbusd", "zmm"],
    "avx2-vnni": ["vpdpwssd", "vpdpbusd", "ymm"],
    "neon": ["fmla"],
    "neon-dotprod": ["sdot"],
}


def levels(names, quick):
    """Each compiles for minutes, so `make test-all` takes a few, and `make test-long` all."""
    return [
        name if name in quick and not IS_LONG else pytest.param(name, marks=pytest.mark.long)
        for name in names
    ]


@pytest.mark.parametrize("level", levels(LEVELS, quick=["avx2"]))
def test_kernel_properties_hold(level):
    if not runs_here(LEVELS[level]) or (str(LEVELS[level]) == str(TARGET) and not IS_LONG):
        pytest.skip("this machine cannot run it, or the rest of the suite does")
    arguments = ["-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *KERNEL_TESTS]
    assert " passed" in finish(
        start_python(
            *arguments, NUMBAKERN_CPU=level, HYPOTHESIS_PROFILE="brief", TEST_FORMATS=FORMATS
        ),
        timeout=3000,
    )


@pytest.mark.parametrize("level", levels(INSTRUCTIONS, quick=["avx512-vnni", "neon-dotprod"]))
def test_kernels_compile_and_use_the_best_instructions(level):
    assembly = run_python(
        """
        from numbakern.cli import warmup
        from numbakern.codegen import FLOAT16
        from numbakern.decoder.kernels import decoding, heads, prompts
        wide = heads.Heads(64)
        attention = decoding.decode_kernel(FLOAT16, wide), prompts.prompt_kernel(FLOAT16, wide)
        layers = *warmup.layer_kernels(), *warmup.format_kernels("IQ4_XS"), *attention
        grids = [warmup.format_kernels(name)[2] for name in ("IQ2_S", "IQ3_XXS")]  # for one token
        for kernel in (*warmup.NATIVES, *layers, *grids, *warmup.optimizer_kernels()[:10]):
            print(kernel.assembly())
        """,
        NUMBAKERN_CPU=level,
    )
    assert [name for name in INSTRUCTIONS[level] if name not in assembly] == []
    assert ("sdot" in assembly) == (level == "neon-dotprod")


def test_apples_name_for_arm_is_the_same_cpu(monkeypatch):
    monkeypatch.setattr(target.llvm, "get_process_triple", lambda: "arm64-apple-darwin23.0.0")
    monkeypatch.setattr(target, "HOST", target.Target("arm64-apple-darwin23.0.0", "apple-m1", ""))
    assert runs_here(target._level("aarch64", "generic", "neon"))


def test_a_cpu_that_is_not_this_one_is_refused():
    level = next(name for name, target in LEVELS.items() if not runs_here(target))
    code = """
        import pytest, torch, numbakern
        with pytest.raises(RuntimeError, match="unset NUMBAKERN_CPU"):
            numbakern.Int8Linear(4, 4)(torch.ones(4))
        print("refused")
    """
    assert "refused" in run_python(code, NUMBAKERN_CPU=level)


def test_numbas_own_settings_narrow_the_target():
    code = "from numbakern.codegen import LANES; print(LANES)"
    assert (
        run_python(code, NUMBAKERN_CPU="", NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="") == "4\n"
    )
