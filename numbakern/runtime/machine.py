"""Facts about the machine that bear on speed. Whatever a system does not tell is None."""

import hashlib
import os
import platform
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def _read(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def cpu_name() -> str:
    match = re.search(r"model name\s*: (.*)", _read("/proc/cpuinfo"))
    return match[1] if match else platform.processor() or platform.machine()


def usable_cores() -> float:
    """How many cores' worth of time this process may have, by its affinity and its container."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = _read("/sys/fs/cgroup/cpu.max").split() or [
        _read(f"/sys/fs/cgroup/cpu/cpu.cfs_{name}_us").strip() for name in ("quota", "period")
    ]
    return min(cores, int(quota[0]) / int(quota[1])) if quota[0].isdigit() else cores


def share_of_cores(threads: int, seconds: float = 0.3) -> float:
    """How much of their time that many busy threads get to run: 1 on a quiet machine."""

    def spin(_: int) -> float:
        start = time.thread_time()
        while time.perf_counter() < end:
            hashlib.sha256(block)  # which lets go of the GIL
        return time.thread_time() - start

    block, end = bytes(1 << 20), time.perf_counter() + seconds
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(spin, range(threads))) / (threads * seconds)


def memory_bytes() -> int | None:
    """The machine's memory, or its container's if that is less."""
    limits = [
        _read(f"/sys/fs/cgroup/{name}").strip()
        for name in ("memory.max", "memory/memory.limit_in_bytes")
    ]
    sizes = [int(limit) for limit in limits if limit.isdigit()]
    if hasattr(os, "sysconf"):
        sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    return min(sizes, default=None)


def process_bytes(field: str) -> int | None:
    """A size of this process, by Linux's name: VmRSS, VmHWM (its peak) or RssAnon (private)."""
    match = re.search(rf"{field}:\s*(\d+) kB", _read("/proc/self/status"))
    return int(match[1]) * 1024 if match else None


def numa_nodes() -> int:
    """How many NUMA nodes have cores that this process may run on."""
    cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    folder = Path("/sys/devices/system/cpu")
    return (
        len({node.name for core in cores for node in (folder / f"cpu{core}").glob("node[0-9]*")})
        or 1
    )


def openmp_libraries() -> list[str]:
    """The OpenMP run times in this process. Each that is used starts a pool of its own."""
    return sorted(set(re.findall(r"/\S*lib[gi]?omp5?[-.]\S*", _read("/proc/self/maps"))))
