"""The layouts that store a matrix by output, beside a grid of scales: compressed-tensors, FP8 and MXFP4.

  X            int8 or FP8              with X_scale or X_scale_inv, and perhaps X_zero_point and X_g_idx
  X_packed     int32 words of integers  with the same, and X_shape
  X_packed     bytes of two FP4         with X_scale, and for NVFP4 X_global_scale
  X_blocks     bytes of two FP4         with X_scales; as [..., outputs, groups, 16]

Each may be a stack of experts.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from gorgon.checkpoints.quantized.matrix import QuantizedMatrix, Rows, group_size_of, packed_rows
from gorgon.checkpoints.quantized.schemes import MX_GROUP, Scheme
from gorgon.checkpoints.quantized.tensors import Malformed, Part, StoredTensors, unpack_down
from gorgon.support.arithmetic import ceil_div

_FP8 = ("float8_e4m3fn", "float8_e5m2")
_SCALE_TYPES = ("float", "uint8")
_WORD_BITS = 32
_FP4_BITS = 4
_FP4_LEVEL = np.float32(0.5)  # the value of level 1


def scaled_matrix(stored: StoredTensors, scheme: Scheme, name: str) -> tuple[str, QuantizedMatrix] | None:
    """If a stored tensor holds a matrix's codes, returns that matrix with the name that transformers has for it."""
    dtype = stored.entry(name).dtype_name
    if name.endswith("_blocks") and dtype == "uint8":
        weight = name.removesuffix("_blocks")
        return weight, _fp4_blocks(stored, weight)
    if name.endswith("_packed"):
        weight = name.removesuffix("_packed")
        return weight, (_packed_fp4 if dtype == "uint8" else _packed_integers)(stored, scheme, weight)
    if name.endswith(("weight", "_proj")) and dtype in ("int8", *_FP8):
        return name, (_integers if dtype == "int8" else _fp8)(stored, scheme, name)
    return None


class _Grid:
    """The scales of a matrix, of which each covers a block of outputs and a group of inputs."""

    def __init__(self, stored: StoredTensors, scheme: Scheme, name: str, shape: tuple[int, ...]) -> None:
        *stack, outputs, inputs = shape
        # One scale for a tensor, or for a row, is stored without the axes that it does not need.
        rows, groups = (*stored.shape(name, *range(len(shape) + 1))[len(stack) :], 1, 1)[:2]
        self.shape = (*stack, rows, groups)
        self.group_size = group_size_of(name, inputs, groups, scheme.group_sizes)
        self._block = group_size_of(name, outputs, rows, scheme.row_blocks)
        self.scales = self.by_output(stored.take(name, self.shape, *_SCALE_TYPES).floats)

    def by_output(self, blocks: Rows) -> Rows:
        def read(expert: int, start: int, stop: int) -> np.ndarray:
            first = start // self._block
            return blocks(expert, first, ceil_div(stop, self._block))[np.arange(start, stop) // self._block - first]

        return blocks if self._block == 1 else read


def _fp8(stored: StoredTensors, scheme: Scheme, weight: str) -> QuantizedMatrix:
    shape = stored.shape(weight, 2, 3)
    # Despite its name, the first is a factor too.
    scales = f"{weight}_scale_inv" if f"{weight}_scale_inv" in stored else f"{weight}_scale"
    grid = _Grid(stored, scheme, scales, shape)
    return QuantizedMatrix(shape, "fp8", 8, stored.take(weight, shape, *_FP8).floats, grid.scales, grid.group_size)


def _integers(stored: StoredTensors, scheme: Scheme, weight: str) -> QuantizedMatrix:
    if not scheme.bits:
        raise Malformed(f"{weight!r} is stored as int8, though the config has no integer weights")
    shape = stored.shape(weight, 2, 3)
    bits = max(scheme.bits)  # the bytes do not tell, and this width holds any
    return _with_parameters(stored, scheme, weight, shape, bits, _signed(stored.take(weight, shape, "int8"), bits))


def _packed_integers(stored: StoredTensors, scheme: Scheme, weight: str) -> QuantizedMatrix:
    *outer, words = stored.shape(f"{weight}_packed", 2, 3)
    shape = tuple(stored.integers(f"{weight}_shape", len(outer) + 1).tolist())
    bits = next((bits for bits in scheme.bits if ceil_div(shape[-1] * bits, _WORD_BITS) == words), None)
    if bits is None:
        raise Malformed(f"'{weight}_packed' does not hold {shape[-1]} integers a row, of a width that the config has")
    codes = stored.take(f"{weight}_packed", (*outer, words), "int32")
    if list(shape[:-1]) != outer:
        raise Malformed(f"{codes.name!r} does not have the {list(shape[:-1])} rows that '{weight}_shape' gives")
    return _with_parameters(stored, scheme, weight, shape, bits, packed_rows(codes, bits, shape[-1]))


def _with_parameters(
    stored: StoredTensors, scheme: Scheme, weight: str, shape: tuple[int, ...], bits: int, codes: Rows
) -> QuantizedMatrix:
    """Makes a matrix of integer codes, with their scales, their zero points and their order."""
    grid = _Grid(stored, scheme, f"{weight}_scale", shape)
    matrix = QuantizedMatrix(shape, "int", bits, codes, grid.scales, grid.group_size)
    if (name := f"{weight}_zero_point") in stored or scheme.asymmetric:
        if stored.entry(name).dtype_name == "int32":
            *stack, rows, groups = grid.shape
            words = stored.take(name, (*stack, ceil_div(rows * bits, _WORD_BITS), groups), "int32")
            matrix = replace(matrix, zeros=grid.by_output(partial(unpack_down, words, bits)))
        else:
            matrix = replace(matrix, zeros=grid.by_output(_signed(stored.take(name, grid.shape, "int8"), bits)))
    if (name := f"{weight}_g_idx") in stored:
        matrix = replace(matrix, order=stored.take(name, (1, matrix.inputs), "int"))
    return matrix


def _signed(part: Part, bits: int) -> Rows:
    """Reads signed bytes as codes."""

    def read(expert: int, start: int, stop: int) -> np.ndarray:
        codes = part.raw(expert, start, stop).view(np.uint8) + np.uint8(2 ** (bits - 1))
        if codes.max() >= 2**bits:
            raise Malformed(f"{part.name!r} has values that do not fit the config's {bits} bits")
        return codes

    return read


def _packed_fp4(stored: StoredTensors, scheme: Scheme, weight: str) -> QuantizedMatrix:
    *outer, pairs = stored.shape(f"{weight}_packed", 2, 3)
    shape = (*outer, 2 * pairs)
    codes = packed_rows(stored.take(f"{weight}_packed", (*outer, pairs), "uint8"), _FP4_BITS, shape[-1])
    grid = _Grid(stored, scheme, f"{weight}_scale", shape)
    divisor = None
    if stored.entry(f"{weight}_scale").dtype_name in _FP8:  # NVFP4, whose scales have a scale
        divisor = stored.take(f"{weight}_global_scale", (*shape[:-2], 1, 1), "float")

    def scales(expert: int, start: int, stop: int) -> np.ndarray:
        halves = grid.scales(expert, start, stop) * _FP4_LEVEL
        return halves if divisor is None else halves / divisor.floats(expert, 0, 1)

    return QuantizedMatrix(shape, "fp4", _FP4_BITS, codes, scales, grid.group_size)


def _fp4_blocks(stored: StoredTensors, weight: str) -> QuantizedMatrix:
    *outer, groups, _ = stored.shape(f"{weight}_blocks", 3, 4)
    blocks = stored.take(f"{weight}_blocks", (*outer, groups, MX_GROUP // 2), "uint8")
    pairs = replace(blocks, height=outer[-1], width=groups * MX_GROUP // 2)
    exponents = stored.take(f"{weight}_scales", (*outer, groups), "uint8", "float8_e8m0fnu")
    shape = (*outer, groups * MX_GROUP)
    codes = packed_rows(pairs, _FP4_BITS, shape[-1])
    return QuantizedMatrix(shape, "fp4", _FP4_BITS, codes, lambda *rows: exponents.floats(*rows) * _FP4_LEVEL, MX_GROUP)
