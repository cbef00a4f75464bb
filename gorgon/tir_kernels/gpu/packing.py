"""A matmul's input on a GPU: float16, in the order in which a matrix instruction takes it.

Each row is first scaled by the power of two that brings its largest value just below 2**14, so that no activation
overflows. Eight rows make a tile: [group of 32 inputs][4 chunks][8 rows][4 words], and then the rows' scales.
Which inputs a chunk has, and which two share a word, follows from the weights' format, so that a matmul never has to
move a weight to another lane.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar

from tvm import tirx

from gorgon.errors import GorgonError
from gorgon.formats.weights import InputPacking
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, bits
from gorgon.tir_kernels.dsl.maths import EXPONENT_BIAS, MANTISSA_BITS, absolute
from gorgon.tir_kernels.gpu.block_row import GROUP, RUN, BlockRow, row_threads
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector
from gorgon.tir_kernels.ops.linear import PackInput

TILE = 8  # rows
CHUNKS = 4  # in a group
CHUNK_WORDS = TILE * VECTOR  # of one tile
GROUP_WORDS = CHUNKS * CHUNK_WORDS  # of one tile

_SCALES_WORDS = 32  # a tile's eight scales take a whole cache line, so that the next tile starts one
_PEAK_EXPONENT = 13  # of a row's largest value after scaling, which leaves float16 a margin for rounding
_LARGEST_EXPONENT_FIELD = 254  # of a finite float32


def row_words(width: int) -> int:
    """Returns a packed row's share of its tile."""
    return (ceil_div(width, GROUP) * GROUP_WORDS + _SCALES_WORDS) // TILE


def declare_packed(k: GpuBuilder, name: str, width: int) -> Array:
    """Declares an operand that holds packed rows, and returns it as [tile][word]."""
    if k.capacity.rows % TILE or k.capacity.most_outputs % TILE:  # the last tile would overrun the tensor
        raise GorgonError(f"a GPU packs rows in tiles of {TILE}; make the most rows and outputs multiples of that")
    return as_tiles(k.operand(name, "int32", ("rows", row_words(width))))


def as_tiles(packed_rows: Array) -> Array:
    """Views [row][a row's share of the words] as [tile][word]."""
    return packed_rows.reshape(ceil_div(packed_rows.shape[0], TILE), TILE * packed_rows.extent(1))


def row_scale(tiles: Array, row: Expr) -> Expr:
    """Returns the factor that undoes the scaling of a packed row."""
    return bits(tiles[row >> 3, tiles.extent(1) - _SCALES_WORDS + (row & (TILE - 1))], "float32")


class GpuPacker(ABC):
    """One order of the inputs within a group. A run of eight inputs is a quarter of its group, and makes four words."""

    pairs: ClassVar[tuple[tuple[int, int], ...]]  # the inputs of a run that share each of its words

    def pack(self, k: GpuBuilder, held: BlockRow, values: Sequence[Expr], tiles: Array, rows: Iterable[Expr]) -> None:
        """Writes the block's `values` as each of those rows."""
        exponent = _peak_exponent_field(k, values)
        factor = k.let(bits((2 * EXPONENT_BIAS + _PEAK_EXPONENT - exponent) << MANTISSA_BITS, "float32"))
        runs = []
        for first in range(0, len(values), RUN):
            run = values[first : first + RUN]
            runs.append([k.pack_halves(run[low] * factor, run[high] * factor) for low, high in self.pairs])

        groups = ceil_div(held.width, GROUP)
        for row in rows:
            tile = tiles.view(row >> 3)
            row_in_tile = k.let(row & (TILE - 1))
            for start, words in zip(held.run_starts, runs, strict=True):
                first_word = k.let((start >> 5) * GROUP_WORDS + row_in_tile * VECTOR)
                quarter = k.let((start >> 3) & (CHUNKS - 1))
                with k.when(start < groups * GROUP):
                    self.store_run(tile, first_word, quarter, words)
            with k.when(k.thread < 1):
                tile[groups * GROUP_WORDS + row_in_tile] = (exponent - _PEAK_EXPONENT) << MANTISSA_BITS

    @abstractmethod
    def store_run(self, tile: Array, first_word: Expr, quarter: Expr, words: list[Expr]) -> None:
        """Stores one quarter of a row's group. `first_word` is where that row starts in the group's first chunk."""


class GpuFloatPacker(GpuPacker):
    """Chunk c has run c. Its word t has the inputs 8 c + t and 8 c + t + 4."""

    pairs = ((0, 4), (1, 5), (2, 6), (3, 7))

    def store_run(self, tile: Array, first_word: Expr, quarter: Expr, words: list[Expr]) -> None:
        tile[first_word + quarter * CHUNK_WORDS] = pack_vector(words)


class GpuQuantizedPacker(GpuPacker):
    """Word t of each chunk comes from run t. A pair is what one mask takes out of a word of quantised weights."""

    pairs = ((0, 2), (1, 3), (4, 6), (5, 7))

    def store_run(self, tile: Array, first_word: Expr, quarter: Expr, words: list[Expr]) -> None:
        for chunk, word in enumerate(words):
            tile[first_word + quarter + chunk * CHUNK_WORDS] = word


PACKERS: dict[InputPacking, GpuPacker] = {"float": GpuFloatPacker(), "quantized": GpuQuantizedPacker()}
PACKERS["quantized_8bit"] = PACKERS["quantized"]


def _peak_exponent_field(k: GpuBuilder, values: Sequence[Expr]) -> Expr:
    """Returns the biased exponent of the block's largest magnitude, clamped so that the scale is a normal number."""
    peak = tirx.const(0.0, "float32")
    for value in values:
        peak = k.let(tirx.max(peak, absolute(value)))
    field = bits(k.all_reduce(peak, tirx.max), "int32") >> MANTISSA_BITS
    return k.let(tirx.min(tirx.max(field, _PEAK_EXPONENT + 1), _LARGEST_EXPONENT_FIELD))


def pack_input(k: GpuBuilder, op: PackInput) -> None:
    """Packs x [rows, width] with a block for each row, since the scale depends on all of the row."""
    x = k.operand("x")
    packed = declare_packed(k, "packed", op.width)
    with k.block_for_each("rows", row_threads(op.width)) as row:
        held = BlockRow(k, op.width)
        PACKERS[op.packing].pack(k, held, held.load(x.view(row)), packed, [row])
