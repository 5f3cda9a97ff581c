"""The CPU that kernels are generated for, as one small record."""

import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from ._compat.facts import numpy_cpu_features


@dataclass(frozen=True)
class Target:
    """An LLVM target, and what follows from it for the shape of a kernel."""

    triple: str
    cpu: str
    features: str  # in LLVM's spelling: "+avx2,-avx512f"

    def has(self, *features: str) -> bool:
        return {f"+{feature}" for feature in features} <= set(self.features.split(","))

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """How many float32 values fill a register."""
        if self.has("avx512f", "avx512bw", "avx512vl"):
            return 16
        return 8 if self.has("avx2") else 4

    @property
    def registers(self) -> int:
        return 32 if self.lanes == 16 or self.is_arm else 16

    @property
    def cache_bytes(self) -> int:
        """The second-level cache that a core of this kind usually has, at the least."""
        return 1 << 20 if self.lanes == 16 else 1 << 19

    @property
    def has_fma(self) -> bool:
        return self.is_arm or self.has("fma")

    @property
    def has_float16(self) -> bool:
        return self.is_arm or self.has("f16c")

    @property
    def has_masks(self) -> bool:
        """Whether one instruction loads or stores part of a vector, of any element size."""
        return self.lanes == 16

    @property
    def has_vnni(self) -> bool:
        return self.has("avx512vnni" if self.lanes == 16 else "avxvnni")

    @property
    def has_bfloat16(self) -> bool:
        """Whether it rounds to bfloat16, multiplies pairs of them, and looks up 128 bytes."""
        is_typed = llvm.llvm_version_info[0] >= 16  # before that, its intrinsics took integers
        return is_typed and self.lanes == 16 and self.has("avx512bf16", "avx512vbmi")

    @property
    def has_pair_dot(self) -> bool:
        """Whether products of int16 pairs are at least as fast as float32 products."""
        return self.is_x86

    @property
    def has_fast_deposit(self) -> bool:
        """Whether one quick instruction spreads bits over a mask. Before Zen 3, AMD's is slow."""
        return self.has("bmi2") and self.cpu not in ("bdver4", "znver1", "znver2")

    @property
    def code_offset(self) -> int:
        """What to add to int8 weights for a byte dot product: x86 wants one side unsigned."""
        return 128 if self.is_x86 else 0

    @property
    def byte_dot_saturates(self) -> bool:
        """Whether a byte dot product sums neighbouring products in 16 bits first."""
        return self.is_x86 and self.lanes > 4 and not self.has_vnni

    def __str__(self) -> str:
        if self.is_x86:
            name = {16: "AVX-512", 8: "AVX2", 4: "SSE"}[self.lanes]
            return f"{name} with VNNI" if self.has_vnni else name
        if self.is_arm:
            return "NEON with dot products" if self.has("dotprod") else "NEON"
        return "portable vectors"


def _level(architecture: str, cpu: str, features: str) -> Target:
    host = llvm.get_process_triple()
    is_host = host.replace("arm64", "aarch64").startswith(architecture)  # Apple's name for it
    triple = host if is_host else f"{architecture}-unknown-linux-gnu"
    return Target(triple, cpu, ",".join(f"+{feature}" for feature in features.split()))


_AVX2 = "avx avx2 fma f16c bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"

# What NUMBAKERN_CPU may name. A level that this machine lacks compiles, but does not run.
LEVELS = {
    "sse2": _level("x86_64", "x86-64", "sse2"),
    "avx2": _level("x86_64", "x86-64-v3", _AVX2),
    "avx2-vnni": _level("x86_64", "x86-64-v3", f"{_AVX2} avxvnni"),
    "avx512": _level("x86_64", "x86-64-v4", _AVX512),
    "avx512-vnni": _level("x86_64", "x86-64-v4", f"{_AVX512} avx512vnni"),
    "neon": _level("aarch64", "generic", "neon"),
    "neon-dotprod": _level("aarch64", "generic", "neon dotprod"),
}


def _host() -> Target:
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every system
        features = ""
    if numpy_cpu_features().get("ASIMDDP"):  # which LLVM leaves out of its list for Arm
        features = f"+dotprod,{features}".rstrip(",")
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


HOST = _host()


def runs_here(target: Target) -> bool:
    wanted = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
    always = {"neon"} if HOST.is_arm else set()
    return target.triple == HOST.triple and HOST.has(*set(wanted) - always)


def _chosen() -> Target:
    if level := os.environ.get("NUMBAKERN_CPU"):
        if level not in LEVELS:
            raise ValueError(f"NUMBAKERN_CPU is {level!r}; unset it or use one of {list(LEVELS)}")
        return LEVELS[level]
    cpu = os.environ.get("NUMBA_CPU_NAME", HOST.cpu)
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else HOST.features)
    return Target(HOST.triple, cpu, features)


TARGET = _chosen()
LANES = TARGET.lanes
CACHE_LINE = 64
