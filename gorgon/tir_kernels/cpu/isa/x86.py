"""int8 dot products on x86-64, whose instructions multiply unsigned weights by signed inputs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.integers import IntegerFormat
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.tir_kernels.cpu.isa import flips
from gorgon.tir_kernels.cpu.isa.base import RECORD_SCALE, Held, Isa, add_each
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, cast
from gorgon.tir_kernels.dsl.vector import splat

# LLVM's names for vpmaddubsw, vpmaddwd and vpshufb, by the register's 32-bit lanes.
_MULTIPLY_BYTES = {8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_MULTIPLY_HALVES = {8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_SHUFFLE_BYTES = {8: "avx2.pshuf.b", 16: "avx512.pshuf.b.512"}

_FLIP_TABLE_ROWS = 16  # with fewer, filling the table costs more than it saves
_TILE_ROWS = 4  # with fewer, moving 4-bit weights through the stack costs AVX2 more than it saves


class Ymm(Isa):
    """Sixteen registers of 256 bits."""

    lanes = 8
    attention_queries = 6
    float_balance = 2.0

    def to_float(self, k: Builder, value: Expr) -> Expr:
        return cast(value, "float32")

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        return (k.let(weights),)

    def look_up(self, k: Builder, codes: Expr, table: Sequence[int]) -> Expr:
        entries = self.call(8, _SHUFFLE_BYTES[self.lanes], self.table_register(table), self.as_integers(codes, 8))
        return self.as_integers(entries, 32)

    def call(self, result_bits: int, name: str, *operands: Expr) -> Expr:
        return tirx.call_llvm_pure_intrin(self.integer_type(result_bits), f"llvm.x86.{name}", *operands)


class Zmm(Ymm):
    """Thirty-two registers of 512 bits."""

    lanes = 16
    matmul_columns = 2
    attention_lanes = 64
    float_balance = 3.0


class AvxVnni(Ymm):
    """vpdpbusd adds four products to each 32-bit lane."""

    matmul_rows = 4
    quantized_balance = 7.0

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        name = f"avx512.vpdpbusd.{32 * self.lanes}"  # LLVM has one name for both encodings
        return self.call(32, name, dot, self.as_integers(weights[0], 8), self.as_integers(values, 8))


class Avx512Vnni(Zmm, AvxVnni):
    prefetches = (2, 6144), (1, 1152)  # the near one keeps loads from queueing behind the far one
    quantized_balance = 10.0


class MultiplyAdd(Ymm):
    """vpmaddubsw adds pairs of products, and saturates at 16 bits.

    Narrow weights leave room to add several input words before widening. 8-bit ones fit only with `flips`.
    """

    offset_words: ClassVar[dict[int, int]] = {4: RECORD_SCALE + 1, 6: RECORD_SCALE + 2}
    halves_bits = 6

    def __init__(self, lanes: int, rows: int, outputs: int = PANEL) -> None:
        """A tile has that many rows and outputs. Weights that find no register go to the stack."""
        self.lanes = lanes
        self.matmul_rows = rows
        self.matmul_columns = outputs // lanes

    def decoded_bits(self, format: IntegerFormat) -> int:
        return format.level_bits

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int, words: range) -> list[list[Expr]]:
        run = 2 ** max(7 - bits, 0)  # input words whose products fit 16 bits together
        ones = splat(1, 2 * self.lanes, "int16")
        rows = [self._pair_sums(k, weights[words.start : words.stop], record, words) for record in records]
        dots: list[Expr] = []  # by row and then by column, as are the 16-bit sums
        halves: list[Expr] = []
        for index in words:
            pairs = [column for row in rows for column in next(row)]
            halves = add_each(k, halves, pairs) if index % run else pairs
            if index % run == run - 1:
                widened = [k.let(self.call(32, _MULTIPLY_HALVES[self.lanes], half, ones)) for half in halves]
                dots = add_each(k, dots, widened) if dots else widened
        columns = self.matmul_columns
        offsets = [k.let(self.offset(partial(self.broadcast, k, record), bits, words)) for record in records]
        return [[dot + offset for dot in dots[row * columns :][:columns]] for row, offset in enumerate(offsets)]

    def weights_for(self, k: Builder, weights: Held, record: Array) -> Iterator[list[Expr]]:
        """Yields, for each input word, the weights of each column as this row needs them."""
        for columns in weights:
            yield [held for (held,) in columns]

    def _pair_sums(self, k: Builder, weights: Held, record: Array, words: range) -> Iterator[list[Expr]]:
        """Yields, for each input word, a row's sums of two products in each column."""
        inputs = self.broadcasts(k, record, words)
        for columns in self.weights_for(k, weights, record):
            values = self.as_integers(next(inputs), 8)
            name = _MULTIPLY_BYTES[self.lanes]
            yield [k.let(self.call(16, name, self.as_integers(column, 8), values)) for column in columns]


class FlipEachRow(MultiplyAdd):
    """Complements 8-bit weights anew for each row."""

    offset_words: ClassVar[dict[int, int]] = {8: flips.OFFSET_WORD}

    def hold(self, k: Builder, words: list[list[Expr]], bits: int) -> Held:
        self._masks = k.scratch("int32", len(flips.MASKS), flips.STRIDE)
        for variant, mask in enumerate(flips.MASKS):
            self._masks[variant, 0] = mask
        return super().hold(k, words, bits)

    def weights_for(self, k: Builder, weights: Held, record: Array) -> Iterator[list[Expr]]:
        for columns, place in zip(weights, flips.places(k, record), strict=True):
            mask = k.let(splat(self._masks[0, place], self.lanes, "int32"))
            yield [held ^ mask for (held,) in columns]


class FlipTable(FlipEachRow):
    """Stores each variant of each word of 8-bit weights, so that a row only has to load the right one."""

    def hold(self, k: Builder, words: list[list[Expr]], bits: int) -> Held:
        self._table = k.scratch("int32", INPUT_WORDS, len(flips.MASKS), flips.STRIDE)
        for index, columns in enumerate(words):
            for column, word in enumerate(map(k.let, columns)):
                for variant, mask in enumerate(flips.MASKS):
                    self._table[index, variant, column * self.lanes] = word ^ mask
        return []

    def weights_for(self, k: Builder, weights: Held, record: Array) -> Iterator[list[Expr]]:
        for index, place in enumerate(flips.places(k, record)):
            yield [self._table.load((index, 0, place + start), self.lanes) for start in range(0, PANEL, self.lanes)]


class Avx2(Ymm):
    """Without VNNI, the best tile depends on the format and on the number of rows."""

    offset_words = MultiplyAdd.offset_words
    halves_bits = MultiplyAdd.halves_bits
    flips_signs = True
    quantized_balance = 4.5

    def micro_kernels(self, format: IntegerFormat) -> dict[int, Isa]:
        """A whole panel's weights go through the stack, which only several rows repay. One row takes a column."""
        if format.level_bits == 8:
            return {
                1: FlipEachRow(self.lanes, rows=1, outputs=self.lanes),
                2: FlipEachRow(self.lanes, rows=1),
                _FLIP_TABLE_ROWS: FlipTable(self.lanes, rows=1),
            }
        column = MultiplyAdd(self.lanes, rows=1, outputs=self.lanes)
        panel = MultiplyAdd(self.lanes, rows=2)
        return {1: column, 2: column, _TILE_ROWS: panel} if format.bits == 4 else {1: column, 2: panel}


class Avx512(Zmm, Avx2):
    prefetches = ((1, 3072),)
    quantized_balance = 6.0

    def micro_kernels(self, format: IntegerFormat) -> dict[int, Isa]:
        """The registers hold a whole panel's weights."""
        if format.level_bits == 8:
            return {1: FlipEachRow(self.lanes, rows=1), _FLIP_TABLE_ROWS: FlipTable(self.lanes, rows=1)}
        return {1: MultiplyAdd(self.lanes, rows=2)}
