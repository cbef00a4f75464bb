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
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, Index, Number, bits, equal
from gorgon.tir_kernels.dsl.maths import EXPONENT_BIAS, MANTISSA_BITS, absolute
from gorgon.tir_kernels.gpu.block_row import GROUP, RUN, BlockRow, row_threads
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector
from gorgon.tir_kernels.ops.linear import PackInput

TILE = 8  # rows
CHUNKS = 4  # in a group
CHUNK_WORDS = TILE * VECTOR  # of one tile
GROUP_WORDS = CHUNKS * CHUNK_WORDS  # of one tile

_SCALES_WORDS = 32  # a tile's eight scales take a whole cache line, so that the next tile starts one
_PEAK_EXPONENT = 13  # of a row's largest value after scaling, which leaves float16 a margin for rounding
_LARGEST_EXPONENT_FIELD = 254  # of a finite float32
# A row's stores are scattered, and one multiprocessor takes a microsecond for so many. Blocks divide those of few rows.
_WIDEST_UNDIVIDED_ROW = 4096
_MOST_DIVIDED_ROWS = 32
_BLOCKS_PER_DIVIDED_ROW = 4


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
    return bits(tiles[_scale_index(tiles, row)], "float32")


def write_row_scale(tiles: Array, row: Expr, scale_bits: Index) -> None:
    tiles[_scale_index(tiles, row)] = scale_bits


def gather_tile(k: GpuBuilder, source: Array, source_row: Expr, target: Array, target_row: Expr) -> None:
    """The block fills one tile of `target` with packed rows. Thread i is given the rows of that tile's row i % 8."""
    source_words = source.view(source_row >> 3, (source_row & (TILE - 1)) * VECTOR, shape=source.shape[1:])
    target_words = target.view(target_row >> 3, (target_row & (TILE - 1)) * VECTOR, shape=target.shape[1:])
    chunks = (source.extent(1) - _SCALES_WORDS) // CHUNK_WORDS
    with k.loop(k.thread // TILE, chunks, k.thread_count // TILE) as chunk:
        target_words[chunk * CHUNK_WORDS] = source_words.load(chunk * CHUNK_WORDS, VECTOR)
    with k.when(k.thread < TILE):
        write_row_scale(target, target_row, source[_scale_index(source, source_row)])


def _scale_index(tiles: Array, row: Expr) -> tuple[Expr, Expr]:
    return row >> 3, tiles.extent(1) - _SCALES_WORDS + (row & (TILE - 1))


class GpuPacker(ABC):
    """One order of the inputs within a group. A run of eight inputs is a quarter of its group, and makes four words."""

    pairs: ClassVar[tuple[tuple[int, int], ...]]  # the inputs of a run that share each of its words

    def pack(
        self,
        k: GpuBuilder,
        held: BlockRow,
        values: Sequence[Expr],
        tiles: Array,
        rows: Iterable[Expr],
        stores: Condition = True,
    ) -> None:
        """Writes the block's `values` as each of those rows. A thread takes part in the writing if it `stores`."""
        exponent = _peak_exponent_field(k, values)
        factor = k.let(bits((2 * EXPONENT_BIAS + _PEAK_EXPONENT - exponent) << MANTISSA_BITS, "float32"))
        runs = [self.run_words(k, values[first : first + RUN], factor) for first in range(0, len(values), RUN)]
        for row in rows:
            for start, words in zip(held.run_starts, runs, strict=True):
                with k.when(start < round_up(held.width, GROUP), stores):
                    self.write_run(k, tiles, row, start, words)
            with k.when(k.thread < 1, stores):
                write_row_scale(tiles, row, (exponent - _PEAK_EXPONENT) << MANTISSA_BITS)

    def run_words(self, k: GpuBuilder, run: Sequence[Expr], factor: Number) -> list[Expr]:
        return [k.pack_halves(run[low] * factor, run[high] * factor) for low, high in self.pairs]

    def write_run(self, k: GpuBuilder, tiles: Array, row: Expr, start: Expr, words: list[Expr]) -> None:
        """Writes the run of a row that begins with input `start`."""
        first_word = k.let((start >> 5) * GROUP_WORDS + (row & (TILE - 1)) * VECTOR)
        quarter = k.let((start >> 3) & (CHUNKS - 1))
        self.store_run(tiles.view(row >> 3), first_word, quarter, words)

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
    """Packs x [rows, width]. A block reads a whole row, since the scale depends on all of it."""
    rows = k.scalar("rows")
    x = k.operand("x")
    packed = declare_packed(k, "packed", op.width)

    def grid(rows: int) -> Grid:
        blocks = _BLOCKS_PER_DIVIDED_ROW if op.width > _WIDEST_UNDIVIDED_ROW and rows <= _MOST_DIVIDED_ROWS else 1
        return Grid(rows, blocks, split_count=blocks)

    with k.launch(["rows"], grid, row_threads(op.width), brief=True), k.when(k.block_x < rows):
        held = BlockRow(k, op.width)
        stores = k.let(equal(k.warp & (k.split_count - 1), k.block_y))
        PACKERS[op.packing].pack(k, held, held.load(x.view(k.block_x)), packed, [k.block_x], stores)
