"""What this machine offers: instruction sets, cores and memory, within the limits set on this process."""

import ctypes
import math
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from gorgon.errors import GorgonError

_AVX2 = ("AVX2", "FMA3", "F16C")
_AVX512 = (*_AVX2, "AVX512F", "AVX512CD", "AVX512BW", "AVX512DQ", "AVX512VL")
# The CPU features that each instruction set needs beyond its architecture's baseline.
ISA_FEATURES: dict[str, tuple[str, ...]] = {
    "avx512_vnni": (*_AVX512, "AVX512VNNI"),
    "avx_vnni": (*_AVX2, "AVXVNNI"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "i8mm": ("ASIMDDP", "I8MM"),
    "dotprod": ("ASIMDDP",),
    "neon": (),
    "portable": (),
}
# Best first. The last runs on any CPU of the architecture.
_ISAS = {"x86_64": ("avx512_vnni", "avx_vnni", "avx512", "avx2", "portable"), "aarch64": ("i8mm", "dotprod", "neon")}

# The words of Linux's auxiliary vector that hold the CPU's features, and each feature's word and bit.
_AT_HWCAP = 16
_AT_HWCAP2 = 26
_LINUX_ARM_BITS = {"ASIMDDP": (_AT_HWCAP, 20), "I8MM": (_AT_HWCAP2, 13)}
_APPLE_ARM_KEYS = {"ASIMDDP": b"hw.optional.arm.FEAT_DotProd", "I8MM": b"hw.optional.arm.FEAT_I8MM"}


def architecture() -> str:
    machine = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(machine, machine)


def architecture_isas(name: str) -> tuple[str, ...]:
    return _ISAS.get(name, ("portable",))


def cpu_features(root: Path = Path("/")) -> frozenset[str]:
    # numpy asks both the CPU and the operating system, on every platform, but knows neither I8MM nor AVX-VNNI.
    from numpy._core._multiarray_umath import __cpu_features__

    features = frozenset(name for name, present in __cpu_features__.items() if present)
    if architecture() == "aarch64" and sys.platform in ("linux", "android", "darwin"):
        return features | arm_features(ctypes.CDLL(None), apple=sys.platform == "darwin")
    if "AVX2" in features and "avx_vnni" in _linux_x86_flags(root):  # it needs no registers beyond AVX2's
        return features | {"AVXVNNI"}
    return features


def _linux_x86_flags(root: Path) -> list[str]:
    """Reads no further than the first core, since Linux describes each on demand."""
    try:
        with (root / "proc/cpuinfo").open() as lines:
            return next((line.split() for line in lines if line.startswith("flags")), [])
    except OSError:
        return []


def arm_features(libc: ctypes.CDLL, apple: bool) -> set[str]:
    if apple:
        return {name for name, key in _APPLE_ARM_KEYS.items() if _sysctl(libc, key)}
    libc.getauxval.argtypes = [ctypes.c_ulong]
    libc.getauxval.restype = ctypes.c_ulong
    return {name for name, (word, bit) in _LINUX_ARM_BITS.items() if (libc.getauxval(word) >> bit) & 1}


def _sysctl(libc: ctypes.CDLL, key: bytes) -> int:
    """Returns the value of one of Apple's system keys. An unknown key reads as zero."""
    value = ctypes.c_int32(0)
    size = ctypes.c_size_t(4)
    libc.sysctlbyname(key, ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value


def runnable_isas() -> list[str]:
    """Returns the instruction sets that this CPU runs, best first."""
    features = cpu_features()
    isas = dict.fromkeys([*architecture_isas(architecture()), "portable"])
    return [isa for isa in isas if features.issuperset(ISA_FEATURES[isa])]


def default_isa() -> str:
    runnable = runnable_isas()
    isa = os.environ.get("GORGON_ISA") or runnable[0]
    if isa not in runnable:
        raise GorgonError(f"GORGON_ISA is {isa!r}, but this CPU runs only {', '.join(runnable)}; choose one of those")
    return isa


def available_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    """Returns the bytes that can be taken without swapping."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    free = _size(root / "proc/meminfo", "MemAvailable:", physical)
    for group in _cgroups(root, "memory"):
        free = min([free, *_numbers(group / "memory.max"), *_numbers(group / "memory.limit_in_bytes")])
    return free


def address_space() -> int | None:
    """Returns the bytes that this process may still map, touched or not, if `ulimit -v` or `ulimit -d` is set."""
    if sys.platform != "linux":  # no other system enforces them on mappings
        return None
    import resource

    left = []
    for kind, label in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            left.append(max(limit - _size(Path("/proc/self/status"), label, 0), 0))
    return min(left, default=None)


def _size(path: Path, label: str, otherwise: int) -> int:
    """Returns the bytes of a line such as "MemAvailable: 2000 kB"."""
    lines = (line for line in _text(path).splitlines() if line.startswith(label))
    return next((int(line.split()[1]) * 1024 for line in lines), otherwise)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yields this process's control groups and their ancestors, of version 1 or 2."""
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
