"""A model's shared library, loaded with its tensors and its thread pool."""

import contextlib
import ctypes
import itertools
import mmap
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.backends import CPU
from gorgon.formats.bundle import ModelFiles
from gorgon.formats.manifest import ENCODE, ENCODED, POOLED, SIZES, Role, TensorSpec
from gorgon.runtime.backends.base import KernelTime, Library, LoadedEncoder
from gorgon.runtime.backends.cpu.mapped import MappedWeights
from gorgon.runtime.tensors import ask_for_huge_pages, checked_weight, tensor_bytes
from gorgon.support.host import available_cores, cpu_features

_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # Python 3.11's mmap has no name for it
_loaded_inodes: dict[Path, dict[int, int]] = {}  # for each path, the files that it has named, numbered in order
_loaded_copies: dict[str, ctypes.CDLL] = {}  # of bundles' libraries, by their SHA-256


class CpuLibrary(Library):
    """Its tensors are numpy arrays, whose memory is committed only as it is touched."""

    device = CPU

    def __init__(self, files: ModelFiles, threads: int | None, blocks: Mapping[Role, int]) -> None:
        super().__init__(files)
        self.isa = _best_isa(files)
        self._code = _load_code(files)
        self._entry_points = {name: self._find_entry_point(name) for name in self.manifest.entries}

        self._weight_files = [self._map(path) for path in files.weights]
        self._loop = _Arguments(self.manifest.tensors, self._weight_files, blocks)
        self.bind_state()

        self.threads = threads or default_threads(self._code)
        self._thread_pool = self._code.gorgon_pool_create(self.threads)
        if not self._thread_pool:
            raise GorgonError(f"cannot start {self.threads} threads; ask for fewer")

    def __getitem__(self, name: str) -> np.ndarray:
        return self._loop.tensors[name]

    def call(self, entry_point: str, sequences: int, level: int = 0) -> None:
        self._loop.sizes[:] = (sequences, self.state.row_count[0], self.state.output_count[0], level)
        self._run(entry_point, self._loop)

    def check_files(self) -> None:
        for file in self._weight_files:
            file.check()

    def time_kernels(self, on: bool) -> list[KernelTime]:
        table = self._code.gorgon_pool_profile(self._thread_pool, False)
        filled = itertools.takewhile(lambda time: time.name, table)
        times = [KernelTime.from_buffer_copy(time) for time in filled]
        self._code.gorgon_pool_profile(self._thread_pool, on)
        return times

    def copy_state(self, source: int, target: int) -> None:
        for spec in self.manifest.tensors:
            if spec.role == "recurrent":
                states = self._loop.tensors[spec.name]
                states[target] = states[source]

    def close(self) -> None:
        self.close_encoder()
        self._code.gorgon_pool_destroy(self._thread_pool)
        self._thread_pool = None
        self.unbind_state()
        self._loop.tensors.clear()
        self._weight_files.clear()

    def _open_encoder(self) -> LoadedEncoder:
        assert self.manifest.encoder
        files = [self._map(self.files.vision())] if self.files.vision else self._weight_files
        arguments = _Arguments(self.manifest.encoder.tensors, files, {})
        self._weight_files = list(dict.fromkeys([*self._weight_files, *files]))
        self._entry_points[ENCODE] = self._find_entry_point(ENCODE)
        return _CpuEncoder(arguments, partial(self._run, ENCODE, arguments))

    def _run(self, entry_point: str, arguments: "_Arguments") -> None:
        status = self._code.gorgon_pool_run(self._thread_pool, self._entry_points[entry_point], *arguments.addresses)
        if any(file.blanked for file in self._weight_files):
            self.check_files()
        if status:
            raise RuntimeError(f"the library's {entry_point} returned {status}")

    def _map(self, path: Path) -> MappedWeights:
        return MappedWeights(path, self.manifest.files.get(path.name))

    def _find_entry_point(self, name: str) -> ctypes.c_void_p:
        function = getattr(self._code, self.manifest.symbol(self.isa, name))
        return ctypes.cast(function, ctypes.c_void_p)


class _Arguments:
    """What an entry point takes: a table of the tensors' addresses, and the sizes of the call."""

    def __init__(self, specs: Sequence[TensorSpec], files: Sequence[MappedWeights], blocks: Mapping[Role, int]) -> None:
        weights = {name: tensor for file in files for name, tensor in file.tensors.items()}
        self.tensors = {spec.name: _provide(spec, weights, blocks) for spec in specs}
        self.sizes = np.zeros(len(SIZES), np.int32)
        self._table = np.array([array.ctypes.data for array in self.tensors.values()], np.uint64)
        self.addresses = (self._table.ctypes.data, self.sizes.ctypes.data)


class _CpuEncoder(LoadedEncoder):
    def __init__(self, arguments: _Arguments, call: Callable[[], None]) -> None:
        self._arguments = arguments
        self._call = call

    def run(self, inputs: Mapping[str, np.ndarray], sizes: Mapping[str, int]) -> np.ndarray:
        tensors = self._arguments.tensors
        for name, rows in inputs.items():
            tensors[name][: len(rows)] = rows
        self._arguments.sizes[:] = list(sizes.values())
        self._call()
        return tensors[ENCODED][: sizes["outputs"]].copy()


def default_threads(code: ctypes.CDLL) -> int:
    """Asks a library's pool how many threads suit this machine. One of the first release gets every logical core."""
    cores = available_cores()
    return code.gorgon_pool_default_threads(cores) if hasattr(code, "gorgon_pool_default_threads") else cores


def _best_isa(files: ModelFiles) -> str:
    """Returns the first variant that this CPU runs, or the one that GORGON_ISA names if it runs that too."""
    features = cpu_features()
    variants = files.manifest.variants
    runnable = [variant.isa for variant in variants if features.issuperset(variant.cpu_features)]
    if not runnable:
        missing = sorted(set(variants[-1].cpu_features) - features)
        raise GorgonError(
            f"{files.library} is built for {variants[-1].isa} and this CPU lacks {', '.join(missing)}; "
            "compile it here, or with `--target portable`"
        )
    wanted = os.environ.get("GORGON_ISA", "")
    return wanted if wanted in runnable else runnable[0]


def _load_code(files: ModelFiles) -> ctypes.CDLL:
    """Loads the shared library, and declares the functions of thread_pool.h."""
    if not files.library.exists():
        raise GorgonError(f"{files.library.parent} is for an app on {files.manifest.platform}; use a desktop bundle")
    try:
        code = _load_copy(files) or ctypes.CDLL(_spelling(files.library.absolute()))
    except OSError as error:
        raise GorgonError(f"cannot load {files.library}: {error}; compile it again on this platform") from error
    code.gorgon_pool_create.restype = ctypes.c_void_p
    code.gorgon_pool_destroy.argtypes = [ctypes.c_void_p]
    code.gorgon_pool_run.argtypes = [ctypes.c_void_p] * 4
    code.gorgon_pool_profile.argtypes = [ctypes.c_void_p, ctypes.c_int32]
    code.gorgon_pool_profile.restype = ctypes.POINTER(KernelTime)
    return code


def _load_copy(files: ModelFiles) -> ctypes.CDLL | None:
    """Loads a private copy of a bundle's library, since a write into a loaded one crashes the process.

    Returns None for a library of the JIT cache, where no temporary folder can hold code, and on Windows, which lets
    nobody write into a loaded library or delete its copy.
    """
    digest = files.manifest.files.get(files.library.name)
    if digest is None or sys.platform == "win32":
        return None
    if digest not in _loaded_copies:
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(prefix="gorgon-") as folder:
            _loaded_copies[digest] = ctypes.CDLL(shutil.copy(files.library, folder))
    return _loaded_copies.get(digest)


def _spelling(path: Path) -> str:
    """The loader knows libraries by path, so a file that has replaced a loaded one needs another spelling of it."""
    versions = _loaded_inodes.setdefault(path, {})
    version = versions.setdefault(path.stat().st_ino, len(versions))
    return f"{path.parent}/{'./' * version}{path.name}"


def _provide(spec: TensorSpec, weights: Mapping[str, np.ndarray], blocks: Mapping[Role, int]) -> np.ndarray:
    """Returns a weight as it is mapped, and for any other tensor reserves zeroed memory."""
    if spec.role == "weight":
        return checked_weight(spec, weights)
    count = blocks.get(spec.role, 1)
    try:
        memory = mmap.mmap(-1, count * tensor_bytes(spec), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    except OSError as error:
        raise GorgonError(f"cannot reserve memory for {spec.name}: {error.strerror}; lower max_memory") from error
    if spec.role == "pages":
        ask_for_huge_pages(memory)
    shape = (count, *spec.shape) if spec.role in POOLED else spec.shape
    return np.frombuffer(memory, spec.dtype).reshape(shape)
