"""The x86-64 variants: their machine code, their emulation, and how a CPU's are found."""

import re
import subprocess

import numpy as np
import pytest

from gorgon.compiler.backends.cpu.codegen import write_object
from gorgon.compiler.backends.cpu.toolchain import find_c_compiler
from gorgon.formats.weights import WEIGHT_FORMATS
from gorgon.support import host
from gorgon.support.sources import PACKAGE_FOLDER
from gorgon.tir_kernels.ops.linear import Matmul, PackInput
from tests.compiler.backends.test_cpu_targets import tool
from tests.support.numerics import assert_same_bits, normal
from tests.tir_kernels.cpu import x86
from tests.tir_kernels.cpu.harness import Library

pytestmark = pytest.mark.skipif(not x86.VARIANTS, reason="needs x86-64 with AVX2")

FORMATS = [WEIGHT_FORMATS[name] for name in ("q8", "iq4")]
KERNELS = {"pack": PackInput(64, "quantized_8bit"), **{format.name: Matmul(format, 32, 64) for format in FORMATS}}
EVEX = "62"  # the first byte of an instruction that only AVX-512 has


def instructions(source, folder):
    """Returns each instruction's first byte and its text."""
    write_object(source, folder / "kernels.o")
    return re.findall(r"^ +\w+: (\w\w) [\w ]*\t(.*)$", tool("llvm-objdump", "-d", folder / "kernels.o"), re.M)


def product(run):
    rng = np.random.default_rng(0)
    x = run("pack", x=normal(rng, 30, 64))
    return np.stack([run(format.name, rows=30, x=x, weight=format.encode(normal(rng, 32, 64))) for format in FORMATS])


@pytest.fixture(scope="module")
def expected():
    return product(Library("avx2", KERNELS))


@pytest.mark.parametrize("isa", x86.EMULATED)
def test_a_variant_uses_its_own_instructions_and_gives_the_bits_of_avx2(isa, expected, tmp_path):
    run = Library(isa, KERNELS, emulated=True)
    assert_same_bits(product(run), expected)
    assert EVEX not in dict(instructions(x86.for_avx2(run.source), tmp_path))

    code = instructions(run.source, tmp_path)
    assert (EVEX in dict(code)) == ("512" in isa)
    multiplies = {match for _, text in code for match in re.findall(r"(vpdpbusd|vpmaddubsw)\t.*%(.mm)\d+$", text)}
    assert multiplies == {("vpdpbusd" if "vnni" in isa else "vpmaddubsw", "zmm" if "512" in isa else "ymm")}


@pytest.mark.parametrize(("flags", "found"), [("avx2 avx_vnni", True), ("avx2 avx512_vnni", False), (None, False)])
def test_python_finds_avx_vnni_among_the_flags_of_linux(flags, found, tmp_path):
    if flags:
        (tmp_path / "proc").mkdir()
        (tmp_path / "proc/cpuinfo").write_text(f"processor\t: 0\nflags\t\t: fpu {flags}\nbugs\t\t:\n")
    assert ("AVXVNNI" in host.cpu_features(tmp_path)) == found


@pytest.mark.parametrize(
    ("isas", "best"),
    [
        (["avx2"], "avx2"),
        (["avx512"], "avx512"),
        (["avx_vnni"], "avx_vnni"),
        (["avx_vnni", "avx512_vnni"], "avx512_vnni"),
    ],
)
def test_the_best_variant_is_chosen(isas, best, monkeypatch):
    monkeypatch.delenv("GORGON_ISA", raising=False)
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset().union(*(host.ISA_FEATURES[isa] for isa in isas)))
    assert host.default_isa() == best


# Stands in for the compiler's header. The program's arguments are EAX of leaf 7.0, EAX of 7.1, and ECX of leaf 1.
FAKE_CPUID = """
#include <stdlib.h>
static char **given;
#define __cpuid_count(leaf, subleaf, a, b, c, d) \\
    (a = leaf == 7 ? atoi(given[1 + subleaf]) : 7, c = leaf == 1 ? atoi(given[3]) : 0, b = d = 0)
"""
ASKING = '#include "cpu.c"\nint main(int count, char **words) { return given = words, gorgon_cpu_has("AVXVNNI"); }'


def test_c_finds_avx_vnni_in_a_subleaf_that_exists_if_the_system_saves_its_registers(tmp_path):
    (tmp_path / "cpuid.h").write_text(FAKE_CPUID)
    (tmp_path / "ask.c").write_text(ASKING)
    folders = ["-I", tmp_path, "-I", PACKAGE_FOLDER / "runtime/native/platform"]
    subprocess.run([*find_c_compiler(), *folders, tmp_path / "ask.c", "-o", tmp_path / "ask"], check=True)
    avx_vnni = 1 << 4
    osxsave = 1 << 27
    cases = [(1, avx_vnni, osxsave), (1, ~avx_vnni, osxsave), (0, avx_vnni, osxsave), (1, avx_vnni, 0)]
    assert [subprocess.call([tmp_path / "ask", *map(str, case)]) for case in cases] == [1, 0, 0, 0]
