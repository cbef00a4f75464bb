"""Products of float32 matrices on float16 tensor cores, to nearly float32's accuracy (Ootomo and Yokota, 2022).

Each row is scaled by a power of two, and each element is then split into a high and a low float16, which hold 22 bits.
Three products stand for one; that of the two low parts is left out.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from tvm import tirx

from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, bits
from gorgon.tir_kernels.dsl.maths import EXPONENT_BIAS, MANTISSA_BITS
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector

TILE = 8  # columns of the sums that one instruction gives
STEP = 16  # their rows, and the terms that it adds to each
QUAD = 4  # lanes that share a row

# A lane's part of a [STEP x TILE] matrix, as `ptx.mma` has its sums: two neighbours in a row, and two in another.
Tile: TypeAlias = list[Expr]

_LARGEST_EXPONENT = 13  # of a scaled row, which leaves its low parts far from float16's subnormals
_HIGH_BITS = -(1 << 13)  # of a float32, those that a float16 holds


@dataclass(frozen=True)
class Scale:
    """The power of two that suits a row."""

    factor: Expr
    inverse: Expr

    @classmethod
    def of(cls, k: GpuBuilder, values: Sequence[Expr], lanes: int) -> "Scale":
        """Takes this lane's part of a row that that many lanes share."""
        chains = [functools.reduce(tirx.max, map(tirx.abs, values[first::VECTOR])) for first in range(VECTOR)]
        largest = k.warp_reduce(functools.reduce(tirx.max, chains), tirx.max, lanes)
        exponent = k.let(tirx.max((bits(largest, "int32") >> MANTISSA_BITS) - _LARGEST_EXPONENT, 1))
        factor = k.let(bits((2 * EXPONENT_BIAS - exponent) << MANTISSA_BITS, "float32"))
        return cls(factor, k.let(bits(exponent << MANTISSA_BITS, "float32")))


@dataclass(frozen=True)
class Split:
    """Words that each hold the high parts, or the low parts, of two neighbours."""

    high: Sequence[Expr]
    low: Sequence[Expr]

    @classmethod
    def of(cls, k: GpuBuilder, scaled: Sequence[Expr]) -> "Split":
        values = [k.let(value) for value in scaled]
        highs = [bits(bits(value, "int32") & _HIGH_BITS, "float32") for value in values]
        lows = [value - high for value, high in zip(values, highs, strict=True)]
        return cls(*([k.pack_halves(*parts[at : at + 2]) for at in range(0, len(parts), 2)] for parts in (highs, lows)))


class LeftOperand:
    """A [STEP x n] matrix that a warp holds as tiles, which it splits as they are needed."""

    def __init__(self, k: GpuBuilder, tiles: Sequence[Tile]) -> None:
        self._k = k
        self._tiles = tiles
        self._scales = [Scale.of(k, [each for tile in tiles for each in tile[at : at + 2]], QUAD) for at in (0, 2)]
        self._steps: dict[int, Split] = {}

    def step(self, index: int) -> Split:
        if index not in self._steps:
            tiles = self._tiles[2 * index : 2 * index + 2]
            scaled = [value * self._scales[at // 2].factor for tile in tiles for at, value in enumerate(tile)]
            self._steps[index] = Split.of(self._k, scaled)
        return self._steps[index]

    def inverse(self, element: int) -> Expr:
        """Returns what undoes the scaling, for that element of a product's tile."""
        return self._scales[element // 2].inverse

    def unscaled(self, product: "Sums") -> list[Tile]:
        return [[value * self.inverse(element) for element, value in enumerate(tile)] for tile in product.tiles()]


class SplitMatrix:
    """Scaled rows in memory: all high parts, and then all low parts. A spare vector in each row spreads the banks."""

    def __init__(self, k: GpuBuilder, words: Array, rows: int, columns: int) -> None:
        self._k = k
        self._words = words.reshape(2, rows, columns // 2 + VECTOR)

    @staticmethod
    def size(rows: int, columns: int) -> int:
        return 2 * rows * (columns // 2 + VECTOR)

    def store(self, row: Expr, column: Index, scaled: Sequence[Expr]) -> None:
        """Stores an aligned run of four or eight elements."""
        split = Split.of(self._k, scaled)
        for part, words in enumerate((split.high, split.low)):
            self._words[part, row, column // 2] = pack_vector(words)

    def rows(self, tile: Index, step: Index) -> Split:
        """Loads the right operand that multiplies by a tile of rows, over one step of their columns."""
        lane = self._k.lane
        address = self._words.address(
            lane >> 4, (lane & 7) + tile * TILE, (lane >> 3 & 1) * VECTOR + step * (STEP // 2)
        )
        words = ptx.load_matrices(self._k, address)
        return Split(words[:2], words[2:])

    def columns(self, tile: Index, step: int) -> Split:
        """Loads the right operand that multiplies by a tile of columns, over one step of the rows."""
        lane = self._k.lane
        words = ptx.load_transposed(self._k, self._words.address(lane >> 4, (lane & 15) + step * STEP, tile * VECTOR))
        return Split(words[:2], words[2:])

    def left(self, first_tile: Index, step: int) -> Split:
        """Loads two tiles of rows as a left operand."""
        top = self.rows(first_tile, step)
        bottom = self.rows(first_tile + 1, step)
        pairs = ((top.high, bottom.high), (top.low, bottom.low))
        return Split(*([upper[0], lower[0], upper[1], lower[1]] for upper, lower in pairs))


class Sums:
    """Some tiles of a product. Tensor cores truncate as they add, so the small terms have sums of their own."""

    def __init__(self, k: GpuBuilder, tiles: int) -> None:
        self._k = k
        self._large = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(tiles)]
        self._small = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(tiles)]

    def add(self, left: Split, rights: Sequence[Split]) -> None:
        """Adds one step to as many of the last tiles as there are right operands. No instruction awaits the last."""
        first = len(self._large) - len(rights)
        for small, right in zip(self._small[first:], rights, strict=True):
            ptx.mma(self._k, *small, *left.low, *right.high)
        for large, right in zip(self._large[first:], rights, strict=True):
            ptx.mma(self._k, *large, *left.high, *right.high)
        for small, right in zip(self._small[first:], rights, strict=True):
            ptx.mma(self._k, *small, *left.high, *right.low)

    def tiles(self) -> list[Tile]:
        pairs = zip(self._large, self._small, strict=True)
        return [[large.live + small.live for large, small in zip(*pair, strict=True)] for pair in pairs]
