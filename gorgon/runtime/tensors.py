"""What every back end needs to provide a library's tensors: their sizes, and the weights' files."""

import contextlib
import math
import mmap
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.manifest import TensorSpec
from gorgon.formats.tensor_file import TensorFile


def tensor_bytes(spec: TensorSpec) -> int:
    """Returns the tensor's size, or for a pooled tensor that of one block."""
    return math.prod(spec.shape) * np.dtype(spec.dtype).itemsize


def ask_for_huge_pages(memory: mmap.mmap) -> None:
    """Memory that every step streams through would otherwise miss the TLB every 4 KiB."""
    with contextlib.suppress(AttributeError, OSError):  # only some systems have them
        memory.madvise(mmap.MADV_HUGEPAGE)


def map_weights(paths: Iterable[Path]) -> dict[str, np.ndarray]:
    """Maps the files into memory, and returns their tensors by name as read-only arrays."""
    weights: dict[str, np.ndarray] = {}
    for path in paths:
        with path.open("rb") as file:
            weights |= tensors_in(path, map_file(file))
    return weights


def map_file(file: BinaryIO) -> mmap.mmap:
    memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    ask_for_huge_pages(memory)
    return memory


def tensors_in(path: Path, memory: mmap.mmap) -> dict[str, np.ndarray]:
    """Returns the tensors of the file at `path` as views of its mapping."""
    return {
        name: np.frombuffer(memory, stored.dtype, math.prod(stored.shape), stored.offset).reshape(stored.shape)
        for name, stored in TensorFile(path).entries.items()
    }


def checked_weight(spec: TensorSpec, weights: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the weight of that name, provided that it has the dtype and the shape that the library needs."""
    array = weights.get(spec.name)
    if array is None or (array.dtype.name, array.shape) != (spec.dtype, spec.shape):
        raise GorgonError(f"the weights lack {spec.name!r} as the library needs it; run `gorgon convert` again")
    return array
