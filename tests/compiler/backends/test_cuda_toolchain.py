"""NVIDIA's own compilers make machine code of the kernels. That needs no GPU."""

import json
import os
import struct
import subprocess
import sys
import zipfile

import pytest
from tvm.relax import op

from gorgon import GorgonError
from gorgon.compiler.backends.cuda import toolchain
from gorgon.formats.backends import Target
from gorgon.formats.manifest import Manifest
from tests.support.cuda import models
from tests.support.programs import compile_for
from tests.support.standard_operators import EXPRESSIONS, half, program_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Gorgon compiles for GPUs only on Linux")

_EM_CUDA = 190


def compile_library(name, folder, target):
    case = models.MODELS[name].case
    case.save(case.make(), folder / "model")
    flags = ["--target", target, "--library-only", "--quantization", models.MODELS[name].quantization]
    command = [sys.executable, "-m", "gorgon", "compile", folder / "model", "-o", folder / "bundle", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    variants = [variant.isa for variant in Manifest.read(folder / "bundle").variants]
    with zipfile.ZipFile(folder / "bundle" / "model.cuda") as archive:
        for variant in variants:
            plan = json.loads(archive.read(f"{variant}/plan.json"))
            assert sorted(name for part in plan["parts"] for name in part) == sorted(plan["launches"])
            for index, names in enumerate(plan["parts"]):
                code = archive.read(f"{variant}/{index}.cubin")
                assert (code[:4], *struct.unpack_from("<H", code, 18)) == (b"\x7fELF", _EM_CUDA)
                assert all(f".text.{name}".encode() in code for name in names)
        assert ("sm_80/0.ptx" in archive.namelist()) == ("sm_80" in variants)
    return variants


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("hybrid", "sm_90"),  # it has attention, experts and recurrent layers
        pytest.param("dense", "sm_90", marks=pytest.mark.slow),
        pytest.param("moe", "sm_80", marks=pytest.mark.slow),
    ],
)
def test_nvcc(name, target, tmp_path, monkeypatch):
    from cuda.pathfinder import find_nvidia_binary_utility

    nvcc = find_nvidia_binary_utility("nvcc")
    assert nvcc, "nvcc is missing; install Gorgon's dev extra"
    monkeypatch.setenv("CUDACXX", nvcc)
    assert compile_library(name, tmp_path, target) == [target]


@pytest.mark.parametrize(
    ("target", "variants"),
    [("sm_120", ["sm_120"]), pytest.param("cuda", ["sm_120", "sm_100", "sm_90", "sm_80"], marks=pytest.mark.slow)],
)
def test_nvrtc(target, variants, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDACXX", raising=False)
    compiler = toolchain.find_cuda_compiler()
    assert isinstance(compiler, toolchain.Nvrtc)
    assert compile_library("bf16", tmp_path, target) == variants
    with pytest.raises(GorgonError, match=r"NVRTC failed: .*error"):
        compiler.compile("not C", "sm_80")


@pytest.mark.parametrize("kind", [toolchain.Nvrtc, toolchain.Nvcc])
def test_the_fallback(kind, tmp_path, monkeypatch):
    """The emulator has the host's C++ library, which would hide a name that the prelude lacks."""
    from cuda.pathfinder import find_nvidia_binary_utility

    def half_functions(g, x, y):
        return op.astype(op.tanh(op.power(half(x), op.exp(half(y)))), "float32")

    monkeypatch.setenv("CUDACXX", find_nvidia_binary_utility("nvcc") if kind is toolchain.Nvcc else "")
    assert isinstance(toolchain.find_cuda_compiler(), kind)
    compile_for(Target("cuda", ("sm_80",)), program_of({**EXPRESSIONS, "half_functions": half_functions}), tmp_path)
    with zipfile.ZipFile(tmp_path / "model.cuda") as archive:
        ptx = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".ptx"))
    assert b"cvt.rn.f16x2.f32" in ptx
    assert ptx.count(b".entry fallback_") >= len(EXPRESSIONS)


def test_a_compiler_that_is_missing_or_newer_than_the_driver(monkeypatch):
    monkeypatch.setenv("CUDACXX", "/no/such/nvcc")
    with pytest.raises(GorgonError, match="correct or unset CUDACXX"):
        toolchain.find_cuda_compiler()
    monkeypatch.delenv("CUDACXX")
    monkeypatch.setattr(toolchain, "_compilers", lambda: iter([type("Compiler", (), {"major": 13})]))
    with pytest.raises(GorgonError, match="pip install nvidia-cuda-nvrtc-cu12"):
        toolchain.find_cuda_compiler(12)


# Reports its major version, and its place as the one architecture that it knows.
STAND_IN_NVRTC = """
int nvrtcVersion(int *major, int *minor) { *major = MAJOR; *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int *count) { *count = 1; return 0; }
int nvrtcGetSupportedArchs(int *numbers) { *numbers = PLACE; return 0; }
"""
PLACES = ["site/nvidia/any/lib", "home/lib64", "path/lib64"]


@pytest.mark.parametrize(
    ("installed", "driver", "chosen"),
    [
        ([(13, 0), (13, 1), (12, 0)], None, (13, 0)),
        ([(13, 0), (12, 0)], 12, (12, 0)),
        ([(13, 0), (12, 1), (12, 2)], 12, (12, 1)),
        ([(12, 0), (13, 2)], 13, (13, 2)),
    ],
)
def test_the_newest_nvrtc_that_the_driver_takes_comes_from_the_first_place(installed, driver, chosen, tmp_path):
    """Each NVRTC is a pair of a major version and an index into PLACES."""
    for major, place in installed:
        library = tmp_path / PLACES[place] / f"libnvrtc.so.{major}"
        library.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", f"-DMAJOR={major}", f"-DPLACE={place}", "-x", "c", "-", "-o", library]
        subprocess.run(command, input=STAND_IN_NVRTC, text=True, check=True)
    (tmp_path / "site" / "nvidia" / "__init__.py").touch()  # hides the real packages
    script = f"""
import sys
sys.path.insert(0, "site")
from gorgon.compiler.backends.cuda.toolchain import find_cuda_compiler
compiler = find_cuda_compiler({driver})
print(compiler.major, *compiler.architectures)
"""
    environment = {**os.environ, "CUDACXX": "", "CUDA_HOME": tmp_path / "home", "CUDA_PATH": tmp_path / "path"}
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert found == "{} sm_{}\n".format(*chosen)
