"""NVIDIA's two compilers. Neither needs a GPU or its driver. Needs no TVM."""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

_MAJOR_VERSIONS = (13, 12)


@dataclass(frozen=True)
class Compiled:
    machine_code: bytes
    ptx: bytes  # which a driver can translate for a later GPU


class CudaCompiler(Protocol):
    major: int
    architectures: frozenset[str]

    def compile(self, source: str, architecture: str) -> Compiled: ...


class Nvcc:
    def __init__(self, command: str) -> None:
        self._command = command
        release = re.search(r"release (\d+)", self._run("--version"))
        self.major = int(release[1]) if release else 0
        self.architectures = frozenset(self._run("--list-gpu-code").split())

    def compile(self, source: str, architecture: str) -> Compiled:
        virtual = architecture.replace("sm_", "compute_")
        with tempfile.TemporaryDirectory() as folder:
            text, ptx, cubin = (Path(folder) / f"kernels.{suffix}" for suffix in ("cu", "ptx", "cubin"))
            text.write_text(source, encoding="utf-8")
            self._run("-ptx", "-w", "-std=c++17", f"-arch={virtual}", str(text), "-o", str(ptx))
            self._run("-cubin", f"-gencode=arch={virtual},code={architecture}", str(ptx), "-o", str(cubin))
            return Compiled(cubin.read_bytes(), ptx.read_bytes())

    def _run(self, *arguments: str) -> str:
        try:
            result = subprocess.run([self._command, *arguments], capture_output=True, text=True, errors="replace")
        except OSError as error:
            raise GorgonError(f"cannot run {self._command}: {error.strerror}; correct or unset CUDACXX") from error
        if result.returncode:
            cause = one_line(result.stderr or result.stdout)
            raise GorgonError(f"{self._command} failed: {cause}; check the CUDA toolkit and its C++ compiler")
        return result.stdout


class Nvrtc:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
        library.nvrtcGetNumSupportedArchs(ctypes.byref(count))
        numbers = (ctypes.c_int * count.value)()
        library.nvrtcGetSupportedArchs(numbers)
        self.major, self.architectures = major.value, frozenset(f"sm_{number}" for number in numbers)

    def compile(self, source: str, architecture: str) -> Compiled:
        library, program = self._library, ctypes.c_void_p()
        options = [f"-arch={architecture}".encode(), b"-std=c++17", b"-w"]
        library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None)
        try:
            if library.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
                cause = one_line(self._product(program, "ProgramLog").rstrip(b"\0").decode(errors="replace"))
                raise GorgonError(f"NVRTC failed: {cause}; install it again, or name nvcc in CUDACXX")
            return Compiled(self._product(program, "CUBIN"), self._product(program, "PTX").rstrip(b"\0"))
        finally:
            library.nvrtcDestroyProgram(ctypes.byref(program))

    def _product(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._library[f"nvrtcGet{kind}Size"](program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._library[f"nvrtcGet{kind}"](program, content)
        return content.raw


def find_cuda_compiler(newest: int | None = None) -> CudaCompiler:
    """The one in CUDACXX, else NVRTC, else nvcc. A driver loads only code of its own major version, or an older."""
    if named := os.environ.get("CUDACXX"):
        return Nvcc(named)
    for compiler in _compilers():
        if _MAJOR_VERSIONS[-1] <= compiler.major <= (newest or compiler.major):
            return compiler
    package = "nvidia-cuda-nvrtc-cu12" if newest == 12 else "nvidia-cuda-nvrtc"
    wanted = "12" if newest == 12 else "12 or 13"
    raise GorgonError(f"compiling for a GPU needs NVRTC or nvcc of CUDA {wanted}; run `pip install {package}`")


def _compilers() -> Iterator[CudaCompiler]:
    toolkits = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    toolkits.append(Path("/usr/local/cuda"))
    wheels = importlib.util.find_spec("nvidia")
    packages = [Path(folder) for folder in (wheels and wheels.submodule_search_locations) or ()]
    folders = [
        *(folder for each in packages for folder in sorted(each.glob("*/lib"))),
        *(t / "lib64" for t in toolkits),
    ]
    for major in _MAJOR_VERSIONS:
        name = f"libnvrtc.so.{major}"
        for path in [*(folder / name for folder in folders if (folder / name).exists()), Path(name)]:
            try:
                # NVRTC opens its builtins by name alone, which finds them only if they are loaded already.
                for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*") if path.is_absolute() else ():
                    ctypes.CDLL(str(builtins))
                yield Nvrtc(ctypes.CDLL(str(path)))
            except OSError:
                continue
    for command in ("nvcc", *(str(toolkit / "bin" / "nvcc") for toolkit in toolkits)):
        if shutil.which(command):
            yield Nvcc(command)
