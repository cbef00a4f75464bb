"""Writes GGUF files of random blocks, which cost what trained weights of those shapes do."""

import functools
from collections.abc import Iterable
from typing import TypeAlias

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

Shape: TypeAlias = tuple[int, ...]
Tensors: TypeAlias = Iterable[tuple[str, Shape, Type]]  # each named without ".weight"

# By our name: the type of the matrices, and that of the output layer, as llama-quantize chooses them.
TYPES = {"f16": (Type.F16, Type.F16), "q8": (Type.Q8_0, Type.Q8_0), "q4": (Type.Q4_0, Type.Q6_K)}

_DEVIATION = 0.02
_POOL_BLOCKS = 2**16
_Q6_K_SCALE = 1e-5  # which gives random 6-bit values with random 8-bit scales about that deviation


def finish_with(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    """Adds the tensors to a writer that has its metadata, and writes the file."""
    made = functools.cache(_random_bytes)
    for name, shape, kind in tensors:
        writer.add_tensor(f"{name}.weight", made(shape, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def layer_tensors(layer: int, floats: dict[str, Shape], matrices: dict[str, Shape], matrix: Type) -> Tensors:
    yield from ((f"blk.{layer}.{name}", shape, Type.F32) for name, shape in floats.items())
    yield from ((f"blk.{layer}.{name}", shape, matrix) for name, shape in matrices.items())


def _random_bytes(shape: Shape, kind: Type) -> np.ndarray:
    """Returns a tensor as GGUF stores it. A norm's weights are ones, and a matrix repeats a pool of random blocks."""
    rng = np.random.default_rng(0)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if len(shape) == 1:
        pool = np.ones(1, np.float32)
    elif kind == Type.Q6_K:  # which the gguf package cannot make; its block ends with a float16 scale
        pool = rng.integers(0, 256, (_POOL_BLOCKS, block_bytes), np.uint8)
        pool.view(np.float16)[:, -1] = _Q6_K_SCALE
    else:
        pool = gguf.quants.quantize(rng.standard_normal((_POOL_BLOCKS, 32), np.float32) * _DEVIATION, kind)
    return np.resize(pool.view(np.uint8), (*shape[:-1], shape[-1] // block_values * block_bytes))
