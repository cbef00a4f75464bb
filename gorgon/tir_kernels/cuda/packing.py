"""A matmul's input on a GPU: float16, in the order that tensor cores read it.

Each row is first scaled by a power of two that brings its largest value near 2**14, so that no activation overflows.
Eight rows make a tile, [group of 32 inputs][4 chunks][8 rows][4 words], followed by the rows' scales. Which inputs
share a word depends on the weights' format: see `fragments.py`.
"""

from collections.abc import Iterable, Sequence

from tvm import tirx

from gorgon.errors import GorgonError
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import GpuBuilder, block_size
from gorgon.tir_kernels.cuda.layout import GROUP, GROUP_WORDS, TILE, row_words
from gorgon.tir_kernels.cuda.scalars import join, load_four, store_four
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, bits
from gorgon.tir_kernels.dsl.maths import absolute
from gorgon.tir_kernels.ops.linear import PackInput

_RUN = 8  # consecutive values that a thread holds


class Row:
    """A row of floats, held in the registers of a block."""

    def __init__(self, k: GpuBuilder, size: int) -> None:
        self._k, self.size = k, size
        turns = ceil_div(round_up(size, GROUP) // _RUN, k.thread_count)
        self.starts = [k.let((k.thread + turn * k.thread_count) * _RUN) for turn in range(turns)]

    @staticmethod
    def threads(size: int) -> int:
        runs = round_up(size, GROUP) // _RUN
        return block_size(ceil_div(runs, ceil_div(runs, 1024)))

    @property
    def columns(self) -> list[Expr]:
        return [start + index for start in self.starts for index in range(_RUN)]

    def load(self, row: Array) -> list[Expr]:
        """With zeros past the end."""
        return [value for start in self.columns[::4] for value in load_four(self._k, row, start)]

    def store(self, row: Array, values: Sequence[Expr]) -> None:
        for index, start in enumerate(self.columns[::4]):
            store_four(self._k, row, start, values[4 * index : 4 * index + 4])

    def pack(self, values: Sequence[Expr], packed: Array, rows: Iterable[Expr], quantized: bool) -> None:
        """Writes `values` as each of those rows."""
        k, peak = self._k, tirx.const(0.0, "float32")
        for value in values:
            peak = k.let(tirx.max(peak, absolute(value)))
        exponent = k.let(tirx.min(tirx.max(bits(k.all_reduce(peak, tirx.max), "int32") >> 23, 14), 254))
        factor = k.let(bits((267 - exponent) << 23, "float32"))
        pairs = [(0, 2), (1, 3), (4, 6), (5, 7)] if quantized else [(index, index + 4) for index in range(4)]
        runs = [
            [ptx.to_halves(k, values[first + low] * factor, values[first + high] * factor)[0] for low, high in pairs]
            for first in range(0, len(values), _RUN)
        ]
        groups = ceil_div(self.size, GROUP)
        for row in rows:
            tile, line = tiles_of(packed, self.size).view(row >> 3), k.let(row & (TILE - 1))
            for start, words in zip(self.starts, runs, strict=True):
                base, quarter = k.let((start >> 5) * GROUP_WORDS + line * 4), k.let((start >> 3) & 3)
                with k.when(start < groups * GROUP):
                    if quantized:
                        for chunk, word in enumerate(words):
                            tile[base + quarter + chunk * 32] = word
                    else:
                        tile[base + quarter * 32] = join(words)
            with k.when(k.thread < 1):
                tile[groups * GROUP_WORDS + line] = (exponent - 13) << 23


def tiles_of(packed: Array, size: int) -> Array:
    return packed.view(0, shape=(1, TILE * row_words(size)))


def row_scale(tiles: Array, row: Expr) -> Expr:
    """What undoes the scaling of that row."""
    return bits(tiles[row >> 3, tiles.shape[1] - 4 * TILE + (row & (TILE - 1))], "float32")


def packed_rows(k: GpuBuilder, name: str, rows: Expr, size: int, output: bool = False) -> Array:
    if k.capacity.rows % TILE or k.capacity.most_outputs % TILE:  # the last tile would overrun the tensor
        raise GorgonError(f"a GPU packs rows in tiles of {TILE}; make the most rows and outputs multiples of that")
    return k.tensor(name, "int32", (1, "rows", row_words(size)), output)


def pack_input(k: GpuBuilder, op: PackInput) -> None:
    size = op.width
    quantized = op.packing == "quantized"
    rows = k.scalar("rows")
    x, packed = k.tensor("x", "float32", ("rows", size)), packed_rows(k, "packed", rows, size, output=True)
    with k.launch(lambda rows: (rows,), Row.threads(size)), k.when(k.block[0] < rows):
        row = Row(k, size)
        row.pack(row.load(x.view(k.block[0])), packed, [k.block[0]], quantized)
