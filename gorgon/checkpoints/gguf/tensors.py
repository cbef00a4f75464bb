"""Hands out a GGUF's tensors, checking each one's shape, and refuses those that nothing has taken."""

import functools
import math

import numpy as np
from gguf import GGML_QUANT_SIZES, MODEL_TENSOR, TENSOR_NAMES, GGMLQuantizationType, dequantize

from gorgon.checkpoints.gguf.header import Header, TensorInfo, damaged, quoted, unsupported
from gorgon.checkpoints.gguf.views import Piece, View


def tensor_name(role: MODEL_TENSOR, layer: int | None = None, suffix: str = ".weight") -> str:
    return TENSOR_NAMES[role].format(bid=layer) + suffix


class StoredTensors:
    def __init__(self, header: Header) -> None:
        self._path = header.path
        self._tensors = header.tensors
        self._left = dict.fromkeys(header.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def rows(self, name: str) -> int:
        """Returns the number of outputs of a matrix, or of each matrix in a stack."""
        return (1, *self._find(name).shape)[-2]

    def take(self, name: str, shape: tuple[int, ...], stored_shape: tuple[int, ...] | None = None) -> Piece:
        """Returns a tensor as the rows of `shape`. The file may add or drop axes of one, or have `stored_shape`."""
        tensor = self._find(name)
        needed = stored_shape or shape
        if [size for size in tensor.shape if size != 1] != [size for size in needed if size != 1]:
            raise damaged(
                tensor.path, f"{name!r} has the shape {list(tensor.shape)}, where the metadata calls for {list(needed)}"
            )
        width = shape[-1] if len(shape) > 1 else 1
        block_values, block_bytes = GGML_QUANT_SIZES[tensor.kind]
        if width % block_values or not _can_dequantize(tensor.kind):
            raise unsupported(tensor.path, f"stores {name!r} as {tensor.kind.name}")
        self._left.pop(name, None)
        rows = math.prod(shape) // width
        return Piece(tensor.path, tensor.offset, tensor.kind, rows, width // block_values * block_bytes)

    def values(self, name: str, count: int) -> np.ndarray:
        return View((count,), [self.take(name, (count,))]).floats(0, count)

    def ignore(self, prefix: str) -> None:
        self._left = {name: None for name in self._left if not name.startswith(prefix)}

    def check_all_taken(self) -> None:
        """Refuses a tensor that nothing has taken, since the model would silently be another."""
        for name in self._left:
            raise unsupported(self._tensors[name].path, f"holds the tensor {quoted(name)}")

    def _find(self, name: str) -> TensorInfo:
        if name not in self._tensors:
            raise damaged(self._path, f"it has no tensor {name!r}")
        return self._tensors[name]


@functools.cache
def _can_dequantize(kind: GGMLQuantizationType) -> bool:
    try:
        dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
