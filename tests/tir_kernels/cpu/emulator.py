"""Runs the functions of an aarch64 library under qemu-user, through runner.c."""

import functools
import shutil
import subprocess
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

import gorgon
from gorgon.compiler.backends.cpu.platforms import PLATFORMS
from gorgon.compiler.backends.cpu.toolchain import find_c_compiler
from gorgon.errors import GorgonError

PLATFORM = PLATFORMS["linux-aarch64"]
OLDEST_CPU = {"i8mm": "max", "dotprod": "cortex-a76", "neon": "cortex-a53"}


def require_tools():
    try:
        find_c_compiler(PLATFORM)
    except GorgonError as error:
        pytest.skip(str(error))
    if not shutil.which("qemu-aarch64"):
        pytest.skip("qemu-user is not installed")
    return PLATFORM


@functools.cache
def _runner():
    """The folder of the built runner, which lasts as long as this cache, and the root of its C library."""
    folder = tempfile.TemporaryDirectory()
    compiler = find_c_compiler(PLATFORM)
    source = Path(__file__).with_name("runner.c")
    headers = Path(gorgon.__file__).parent / "runtime" / "native"
    subprocess.run([*compiler, "-I", headers, source, "-o", Path(folder.name) / "runner", "-ldl"], check=True)
    loader = subprocess.check_output([*compiler, "-print-file-name=ld-linux-aarch64.so.1"], text=True)
    return folder, Path(loader.strip()).parent.resolve().parent


class Emulator:
    def __init__(self, library, cpu):
        folder, root = _runner()
        self._threads = 0
        self._file = tempfile.NamedTemporaryFile(buffering=0)
        self._file.truncate(1)  # an empty file cannot be mapped
        command = ["qemu-aarch64", "-cpu", cpu, "-L", root, Path(folder.name) / "runner", library, self._file.name]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=folder.name
        )
        weakref.finalize(self, self._process.communicate)
        self._reply()  # the library is loaded, and may now be deleted

    def set_threads(self, count):
        self._threads = count

    def call(self, symbol, arguments):
        """Arguments are integers, or the harness's guarded tensors."""
        tensors = [argument for argument in arguments if not isinstance(argument, int)]
        blocks = [tensor.memory for tensor in tensors]
        offsets = iter(self._upload(blocks))
        words = [f"={a}" if isinstance(a, int) else f"@{next(offsets) + a.start}" for a in arguments]
        return self._run(symbol, [], words, blocks)

    def call_entry(self, symbol, tensors, sizes):
        """Calls a model's entry point. Only writable tensors are copied back."""
        table = np.zeros(len(tensors), np.int64)
        blocks = [table, sizes, *tensors]
        table[:] = _offsets(blocks)[2:]
        offsets = self._upload(blocks)
        return self._run(symbol, range(0, table.nbytes, 8), [f"@{offset}" for offset in offsets[:2]], blocks)

    def _upload(self, blocks):
        offsets = _offsets(blocks)
        for offset, block in zip(offsets, blocks, strict=True):
            self._file.seek(offset)
            self._file.write(block.data)
        return offsets

    def _run(self, symbol, fixups, words, blocks):
        print(symbol, self._threads, len(fixups), len(words), *fixups, *words, file=self._process.stdin, flush=True)
        result = self._reply()
        for offset, block in zip(_offsets(blocks), blocks, strict=True):
            if block.flags.writeable:
                self._file.seek(offset)
                self._file.readinto(block.data)
        return result

    def _reply(self):
        if not (line := self._process.stdout.readline()):
            raise ChildProcessError(f"the emulated program ended with status {self._process.wait()}")
        return int(line)


def _offsets(blocks):
    return np.cumsum([0, *(-(-block.nbytes // 128) * 128 for block in blocks)])[:-1].tolist()
