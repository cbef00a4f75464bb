"""A GPU for machines that have none: g++ stands in for NVIDIA's compiler, and driver.cpp for its driver.

It runs the very source that a GPU would, so it finds wrong indices and missing barriers. It knows nothing of speed.
"""

import ctypes
import hashlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from gorgon.runtime.backends.cuda import driver
from gorgon.support.host import runnable_isas

_HERE = Path(__file__).parent
_FLAGS = ["-std=c++17", "-shared", "-fPIC", "-mavx2", "-mf16c", "-mfma", "-fno-strict-aliasing", "-fwrapv", "-w"]
_KERNEL_START = re.compile(r'(?=extern "C" __global__)')  # of a declaration or a definition
_DEFINITION = re.compile(r"(\w+)\(([^()]*)\) \{")
_DYNAMIC_SHARED = re.compile(r"extern __shared__ .* (\w+)\[\];")
_ELF_FLAGS = slice(48, 52)
_IS_PTX = 1 << 16


class Emulator:
    major = 13
    architectures = frozenset(f"sm_{number}" for number in (80, 86, 87, 89, 90, 100, 103, 110, 120, 121))

    def __init__(self, folder):
        if not (sys.platform == "linux" and shutil.which("g++") and "avx2" in runnable_isas()):
            pytest.skip("the emulated GPU needs Linux, g++ and AVX2")
        from cuda.pathfinder import find_nvidia_header_directory

        headers = find_nvidia_header_directory("cudart")
        assert headers, "cuda.h is missing; install Gorgon's dev extra"
        self._folder = folder
        self.path = folder / "libemulated.so"
        self._options = ["-Og", "-fstack-reuse=none", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        with FileLock(folder / "lock"):
            if not self.path.exists():
                shutil.copy(_HERE / "fibers.h", folder)
                header = shutil.copy(_HERE / "device.h", folder)
                _run(*self._options, "-c", "-x", "c++-header", header, "-o", f"{header}.gch")
                _run("-O2", f"-I{headers}", _HERE / "driver.cpp", _HERE / "fibers.cpp", "-o", self.path)
        self._library = ctypes.CDLL(str(self.path))

    def compile(self, source, architecture):
        """device.h replaces the source's inline assembly. The rest of its prelude is compiled as it is."""
        from gorgon.compiler.backends.cuda.prelude import END_OF_ASSEMBLY
        from gorgon.compiler.backends.cuda.toolchain import Compiled

        prelude, *pieces = _KERNEL_START.split(source.partition(END_OF_ASSEMBLY)[2])
        objects = [self._object(prelude, piece) for piece in pieces if _DEFINITION.search(piece)]
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "kernels.so"
            _run(*objects, self.path, "-o", library)
            image = library.read_bytes()
        assert architecture.removesuffix("a") in self.architectures
        number = int(re.search(r"\d+", architecture)[0])
        ptx = b"" if architecture.endswith("a") else _with_flags(image, number | _IS_PTX)
        return Compiled(_with_flags(image, number), ptx)

    def _object(self, prelude, kernel):
        """Models share many kernels, so each is compiled once."""
        name, parameters = _DEFINITION.search(kernel).groups()
        kernel = _DYNAMIC_SHARED.sub(r"char* \1 = shared_pool;", kernel.strip())
        count = f'extern "C" int {name}_arguments = {parameters.count(",") + 1};'
        text = "\n".join(['#include "device.h"', prelude, kernel, count, ""])
        path = self._folder / f"{hashlib.sha256(text.encode()).hexdigest()}.o"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.with_suffix(".cpp").write_text(text)
                _run(*self._options, "-c", path.with_suffix(".cpp"), "-o", path)
        return path

    def variable(self, name, kind=ctypes.c_size_t):
        return kind.in_dll(self._library, f"emulated_{name}")

    def become(self, capability, multiprocessors=132, integrated=False):
        self.variable("multiprocessors", ctypes.c_int).value = multiprocessors
        self.variable("integrated", ctypes.c_int).value = integrated
        self.variable("major", ctypes.c_int).value, self.variable("minor", ctypes.c_int).value = capability
        driver.open_gpu.cache_clear()

    def plug_in(self, monkeypatch):
        import gorgon.compiler.build  # noqa: F401 - with TVM loaded, the compiler runs in this process

        self.become((9, 0))
        self.variable("memory").value = 2**32
        self.variable("hidden").value = 0
        self.variable("page_cache").value = 0
        monkeypatch.setattr(driver, "DRIVER_LIBRARY", str(self.path))
        monkeypatch.setattr("gorgon.compiler.backends.cuda.toolchain._compilers", lambda: iter([self]))
        monkeypatch.setenv("GORGON_HOME", str(self._folder / "home"))
        for name in ("CUDACXX", "GORGON_DEVICE"):
            monkeypatch.delenv(name, raising=False)


def _with_flags(image, flags):
    return image[: _ELF_FLAGS.start] + flags.to_bytes(4, "little") + image[_ELF_FLAGS.stop :]


def _run(*arguments):
    result = subprocess.run(["g++", *_FLAGS, *map(str, arguments)], capture_output=True, text=True)
    assert not result.returncode, result.stderr[:1500]
