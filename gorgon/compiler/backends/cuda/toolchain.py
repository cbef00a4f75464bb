"""Finds and calls NVIDIA's two compilers, NVRTC and nvcc. Neither needs a GPU, its driver or TVM.

NVIDIA's cuda-pathfinder does not serve here. It loads one NVRTC per process, the newest of those installed, and cannot
be asked for a major version. Yet a CUDA 12 driver needs the NVRTC of CUDA 12, even where torch has brought that of
CUDA 13. cuda-bindings loads NVRTC through it, and would add 30 MB to every installation for a dozen calls.
"""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gorgon.errors import GorgonError
from gorgon.support.files import one_line
from gorgon.support.full_disk import check_tool_output, temporary_folder

_MAJOR_VERSIONS = (13, 12)  # of CUDA, in order of preference
_OLDEST_VERSION = min(_MAJOR_VERSIONS)
# A compiler left to fuse products with sums does so differently in each tiling, so a row's bits would depend on its
# batch. The kernels write their own fused operations.
_NO_FUSING = "--fmad=false"
_LANGUAGE_OPTIONS = ("-std=c++17", _NO_FUSING, "-w")  # -w, since nobody reads the warnings about generated code


@dataclass(frozen=True)
class Compiled:
    machine_code: bytes
    ptx: bytes  # which a driver can translate for a later GPU


class CudaCompiler(Protocol):
    major: int  # the major version of its CUDA release
    architectures: frozenset[str]  # those that it can compile for, such as "sm_90"

    def compile(self, source: str, architecture: str) -> Compiled:
        """Compiles CUDA C for one architecture. Several threads may call it at once."""


class Nvcc:
    def __init__(self, command: str) -> None:
        self._command = command
        release = re.search(r"release (\d+)", self._run("--version"))
        self.major = int(release[1]) if release else 0
        self.architectures = frozenset(self._run("--list-gpu-code").split())

    def compile(self, source: str, architecture: str) -> Compiled:
        virtual = architecture.replace("sm_", "compute_")
        with temporary_folder() as folder:
            text = Path(folder) / "kernels.cu"
            ptx = text.with_suffix(".ptx")
            cubin = text.with_suffix(".cubin")
            text.write_text(source, encoding="utf-8")
            self._run("-ptx", *_LANGUAGE_OPTIONS, f"-arch={virtual}", str(text), "-o", str(ptx))
            self._run("-cubin", _NO_FUSING, f"-gencode=arch={virtual},code={architecture}", str(ptx), "-o", str(cubin))
            return Compiled(cubin.read_bytes(), ptx.read_bytes())

    def _run(self, *arguments: str) -> str:
        try:
            result = subprocess.run([self._command, *arguments], capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise GorgonError(f"cannot run {self._command}: {error.strerror}; correct or unset CUDACXX") from error
        if result.returncode:
            check_tool_output(result.stderr + result.stdout)
            cause = one_line(result.stderr or result.stdout)
            raise GorgonError(f"{self._command} failed: {cause}; check the CUDA toolkit and its C++ compiler")
        return result.stdout


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        major = ctypes.c_int()
        minor = ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        self.major = major.value
        count = ctypes.c_int()
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        library.nvrtcGetSupportedArchs(numbers)
        self.architectures = frozenset(f"sm_{number}" for number in numbers)

    def compile(self, source: str, architecture: str) -> Compiled:
        library = self._library
        program = ctypes.c_void_p()
        options = [option.encode() for option in (f"-arch={architecture}", *_LANGUAGE_OPTIONS)]
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
        try:
            if library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
                cause = one_line(self._output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace"))
                raise GorgonError(f"NVRTC failed: {cause}; install it again, or name nvcc in CUDACXX")
            return Compiled(self._output(program, "CUBIN"), self._output(program, "PTX").rstrip(b"\0"))
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    def _output(self, program: ctypes.c_void_p, kind: str) -> bytes:
        """Returns a compiled program's "CUBIN", "PTX" or "ProgramLog"."""
        size = ctypes.c_size_t()
        self._library[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._library[f"nvrtcGet{kind}"](program, content)
        return content.raw


def find_cuda_compiler(newest: int | None = None) -> CudaCompiler:
    """Returns the nvcc that CUDACXX names, else an NVRTC, else an nvcc.

    `newest` is the major version of the driver, which loads only code of its own major version or an older one.
    """
    if named := os.environ.get("CUDACXX"):
        return Nvcc(named)
    for compiler in _compilers():
        if compiler.major >= _OLDEST_VERSION and (not newest or compiler.major <= newest):
            return compiler
    package = "nvidia-cuda-nvrtc-cu12" if newest == 12 else "nvidia-cuda-nvrtc"
    wanted = "12" if newest == 12 else "12 or 13"
    raise GorgonError(f"compiling for a GPU needs NVRTC or nvcc of CUDA {wanted}; run `pip install {package}`")


def _compilers() -> Iterator[CudaCompiler]:
    """Yields every compiler on this machine, in order of preference."""
    for major in _MAJOR_VERSIONS:
        for path in _nvrtc_paths(major):
            try:
                yield _load_nvrtc(path, major)
            except OSError:
                continue
    commands = ["nvcc", *(str(toolkit / "bin" / "nvcc") for toolkit in _toolkits())]
    for command in commands:
        if shutil.which(command):
            yield Nvcc(command)


def _toolkits() -> list[Path]:
    named = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    return [*named, Path("/usr/local/cuda")]


def _nvrtc_paths(major: int) -> list[Path]:
    """Returns the copies in NVIDIA's Python packages and in toolkits, then the bare name for the loader's search."""
    name = f"libnvrtc.so.{major}"
    paths = []
    if namespace := importlib.util.find_spec("nvidia"):
        for folder in namespace.submodule_search_locations or ():
            paths += sorted(Path(folder).glob(f"*/lib/{name}"))
    paths += [toolkit / "lib64" / name for toolkit in _toolkits()]
    return [*filter(Path.exists, paths), Path(name)]


def _load_nvrtc(path: Path, major: int) -> Nvrtc:
    if path.is_absolute():
        # NVRTC opens its builtins by name alone, which finds them only if they are loaded already.
        for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
            ctypes.CDLL(str(builtins))
    return Nvrtc(ctypes.CDLL(str(path)))
