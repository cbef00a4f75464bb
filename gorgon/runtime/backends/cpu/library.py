"""A loaded model library with its tensors and its thread pool."""

import contextlib
import ctypes
import itertools
import math
import mmap
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.manifest import POOLED, SIZES, Manifest, Role, TensorSpec
from gorgon.formats.tensor_file import TensorFile
from gorgon.runtime.backends.base import KernelTime, Library
from gorgon.support.host import cpu_features

_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE
_loaded_inodes: dict[Path, dict[int, int]] = {}


@dataclass(frozen=True)
class ModelFiles:
    """The parts of a bundle. In the JIT cache they lie in separate folders."""

    name: str
    manifest: Manifest
    library: Path
    weights: tuple[Path, ...]
    text: Path  # the folder of the tokenizer


def tensor_bytes(spec: TensorSpec) -> int:
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


class CpuLibrary(Library):
    """`library[name]` is one of the host's tensors. Memory is committed only as it is touched."""

    device = "cpu"

    def __init__(self, files: ModelFiles, threads: int, units: Mapping[Role, int]) -> None:
        self.manifest = files.manifest
        self.isa = _best_isa(files)
        if not files.library.exists():
            raise GorgonError(f"{files.library.parent} is for an app on {self.manifest.platform}; use a desktop bundle")
        try:
            self._code = _load(files.library.absolute())
        except OSError as error:
            raise GorgonError(f"cannot load {files.library}: {error}; compile it again on this platform") from error
        weights = {name: array for path in files.weights for name, array in map_weights(path).items()}
        self._tensors = {spec.name: _provide(spec, weights, units) for spec in self.manifest.tensors}
        self.bind_state()
        self._table = np.array([array.ctypes.data for array in self._tensors.values()], np.uint64)
        self._sizes = np.zeros(len(SIZES), np.int32)
        self._arguments = self._table.ctypes.data, self._sizes.ctypes.data
        self._entries = {
            name: ctypes.cast(getattr(self._code, self.manifest.symbol(self.isa, name)), ctypes.c_void_p)
            for name in self.manifest.entries
        }
        self._code.gorgon_pool_create.restype = ctypes.c_void_p
        self._code.gorgon_pool_destroy.argtypes = [ctypes.c_void_p]
        self._code.gorgon_pool_run.argtypes = [ctypes.c_void_p] * 4
        self._code.gorgon_pool_profile.argtypes = [ctypes.c_void_p, ctypes.c_int32]
        self._code.gorgon_pool_profile.restype = ctypes.POINTER(KernelTime)
        self._pool = self._code.gorgon_pool_create(threads)
        if not self._pool:
            raise GorgonError(f"cannot start {threads} threads; ask for fewer")

    def __getitem__(self, name: str) -> np.ndarray:
        return self._tensors[name]

    def call(self, entry_point: str, sequences: int, level: int = 0) -> None:
        """Runs an entry point on the first `sequences` batch entries, and the rows that were last laid out."""
        self._sizes[:] = sequences, self.state.row_count[0], self.state.output_count[0], level
        if status := self._code.gorgon_pool_run(self._pool, self._entries[entry_point], *self._arguments):
            raise RuntimeError(f"the library's {entry_point} returned {status}")

    def time_kernels(self, on: bool) -> list[KernelTime]:
        """Returns the times so far, then starts again from zero or stops. No entry point may be running."""
        table = self._code.gorgon_pool_profile(self._pool, False)
        times = [KernelTime.from_buffer_copy(each) for each in itertools.takewhile(lambda each: each.name, table)]
        self._code.gorgon_pool_profile(self._pool, on)
        return times

    def copy_state(self, source: int, target: int) -> None:
        for tensor in (self[spec.name] for spec in self.manifest.tensors if spec.role == "recurrent"):
            tensor[target] = tensor[source]

    def close(self) -> None:
        self._code.gorgon_pool_destroy(self._pool)
        self._pool = None
        self.unbind_state()
        self._tensors.clear()


def _best_isa(files: ModelFiles) -> str:
    features, variants = cpu_features(), files.manifest.variants
    runnable = [variant.isa for variant in variants if features.issuperset(variant.cpu_features)]
    if not runnable:
        missing = sorted(set(variants[-1].cpu_features) - features)
        raise GorgonError(
            f"{files.library} is built for {variants[-1].isa} and this CPU lacks {', '.join(missing)}; "
            "compile it here, or with `--target portable`"
        )
    return wanted if (wanted := os.environ.get("GORGON_ISA", "")) in runnable else runnable[0]


def _load(path: Path) -> ctypes.CDLL:
    # The loader knows libraries by path, so a file that has replaced a loaded one needs a new spelling of it.
    versions = _loaded_inodes.setdefault(path, {})
    version = versions.setdefault(path.stat().st_ino, len(versions))
    return ctypes.CDLL(f"{path.parent}/{'./' * version}{path.name}")


def map_weights(path: Path) -> dict[str, np.ndarray]:
    entries = TensorFile(path).entries
    with path.open("rb") as file:
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return {
        name: np.frombuffer(memory, entry.dtype, math.prod(entry.shape), entry.offset).reshape(entry.shape)
        for name, entry in entries.items()
    }


def checked_weight(spec: TensorSpec, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    array = weights.get(spec.name)
    if array is None or (array.dtype.name, array.shape) != (spec.dtype, spec.shape):
        raise GorgonError(f"the weights lack {spec.name!r} as the library needs it; run `gorgon convert` again")
    return array


def _provide(spec: TensorSpec, weights: dict[str, np.ndarray], units: Mapping[Role, int]) -> np.ndarray:
    if spec.role == "weight":
        return checked_weight(spec, weights)
    count = units.get(spec.role, 1)
    try:
        memory = mmap.mmap(-1, count * tensor_bytes(spec), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
    except OSError as error:
        raise GorgonError(f"cannot reserve memory for {spec.name}: {error.strerror}; lower max_memory") from error
    if spec.role == "pages":
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, spec.dtype).reshape((count, *spec.shape) if spec.role in POOLED else spec.shape)
