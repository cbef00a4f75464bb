"""What this machine offers: instruction sets, cores and memory, within the limits set on this process."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from gorgon.errors import GorgonError

# Best first, with the CPU features that each needs.
ISA_FEATURES: dict[str, tuple[str, ...]] = {
    "avx512_vnni": ("AVX2", "FMA3", "F16C", "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL", "AVX512VNNI"),
    "avx2": ("AVX2", "FMA3", "F16C"),
    "portable": (),
}


def cpu_features() -> frozenset[str]:
    # numpy asks both the CPU and the operating system, on every platform.
    from numpy._core._multiarray_umath import __cpu_features__

    return frozenset(name for name, present in __cpu_features__.items() if present)


def runnable_isas() -> list[str]:
    features = cpu_features()
    return [isa for isa, needed in ISA_FEATURES.items() if features.issuperset(needed)]


def default_isa() -> str:
    runnable = runnable_isas()
    isa = os.environ.get("GORGON_ISA") or runnable[0]
    if isa not in runnable:
        raise GorgonError(f"GORGON_ISA is {isa!r}, but this CPU runs only {', '.join(runnable)}; choose one of those")
    return isa


def target_isa(target: str) -> str:
    """The instruction set for a `--target`. It must be of this machine's architecture, whose linker is used."""
    known = list(ISA_FEATURES) if platform.machine().lower() in ("x86_64", "amd64") else ["portable"]
    if target not in ("host", *known):
        raise GorgonError(f"there is no target {target!r} on this machine; give host, {', '.join(known)}")
    return default_isa() if target == "host" else target


def available_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be taken without swapping."""
    free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for line in _text(root / "proc/meminfo").splitlines():
        if line.startswith("MemAvailable:"):
            free = int(line.split()[1]) * 1024
    for group in _cgroups(root, "memory"):
        free = min([free, *_numbers(group / "memory.max"), *_numbers(group / "memory.limit_in_bytes")])
    return free


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, of version 1 or 2."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / folder


def _numbers(*paths: Path) -> list[int]:
    try:
        return [int(word) for path in paths for word in _text(path).split()]
    except ValueError:  # "max"
        return []


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
