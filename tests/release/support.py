"""Finds the releases' files and runs Gorgon as a user would. The tests and `make` share this."""

import hashlib
import json
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/checkpoints"))
GORGON = (sys.executable, "-m", "gorgon")

# The flags in /proc/cpuinfo that each x86-64 variant needs, best variant first.
_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}
VARIANTS = {"avx512_vnni": _AVX512 | {"avx512_vnni"}, "avx2": _AVX2, "portable": set()}
# No release has recorded these. They must give the logits of avx2.
LATER_VARIANTS = {"avx_vnni": _AVX2 | {"avx_vnni"}, "avx512": _AVX512}

x86_64_linux = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="the releases' code and logits are for x86-64 Linux",
)


def runnable_variants(variants=VARIANTS):
    """Returns the variants that this CPU runs, best first."""
    flags = set(Path("/proc/cpuinfo").read_text().split())
    return [variant for variant, needed in variants.items() if needed <= flags]


def run(*command, **variables):
    """Runs a program that must succeed, with more environment variables, and returns what it printed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env={**os.environ, **variables})
    assert result.returncode == 0, result.stderr
    return result.stdout


def gorgon(*arguments, **variables):
    return run(*GORGON, *arguments, **variables)


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n", encoding="utf-8")


def sha256(array):
    return hashlib.sha256(array.tobytes()).hexdigest()
