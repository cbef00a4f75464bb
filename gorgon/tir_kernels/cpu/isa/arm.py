"""int8 dot products on 64-bit ARM. Half of the 32 registers hold a group's weights for eight outputs."""

import copy
from collections.abc import Iterator, Sequence

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.formats.weights.integers import IntegerFormat
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.tir_kernels.cpu.isa.base import SIGN_BITS, Held, Isa, add_each
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, bits, cast, dtype_of
from gorgon.tir_kernels.dsl.vector import splat, take_lanes

_BYTE_HALVES = (range(8), range(8, 16))
# Orders of the lanes of two registers, counted through both.
_ZIP_LOW = (0, 4, 1, 5)
_ZIP_HIGH = (2, 6, 3, 7)


def _call(result: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(result, f"llvm.aarch64.neon.{name}", *operands)


def _pick(first: Expr, second: Expr, lanes: Sequence[int]) -> Expr:
    return tirx.Shuffle([first, second], [tirx.const(lane, "int32") for lane in lanes])


class Arm(Isa):
    matmul_columns = 2
    attention_queries = 5

    def whole_panel(self) -> Isa:
        """Returns the micro-kernel for a single row, which stays in registers with all its sums."""
        wide = copy.copy(self)
        wide.matmul_columns = PANEL // self.lanes
        return wide

    def to_float(self, k: Builder, value: Expr) -> Expr:
        return cast(value, "float32")

    def broadcasts(self, k: Builder, record: Array, words: range) -> Iterator[Expr]:
        """One load serves four words, since a multiplication can name a lane."""
        for start in words[:: self.lanes]:
            loaded = k.let(record.load(start, self.lanes))
            for lane in range(self.lanes):
                yield k.let(splat(take_lanes(loaded, range(lane, lane + 1)), self.lanes, record.dtype))

    def broadcast(self, k: Builder, record: Array, index: int, dtype: str = "int32") -> Expr:
        """One load serves the scale and the offset."""
        last_words = bits(record.load(INPUT_WORDS, self.lanes), dtype)
        return _pick(last_words, last_words, [index - INPUT_WORDS] * self.lanes)

    def nibbles(self, words: Expr, high: bool) -> Expr:
        """A shift of each byte needs no mask."""
        if not high:
            return super().nibbles(words, high)
        return self.as_integers(tirx.reinterpret("uint8x16", words) >> splat(4, 16, "uint8"), 32)

    def look_up(self, k: Builder, codes: Expr, table: Sequence[int]) -> Expr:
        return self.as_integers(_call("int8x16", "tbl1", self.table_register(table), self.as_integers(codes, 8)), 32)

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        """Returns signed bytes: 8-bit weights lose their bias, and 4-bit ones fit with it."""
        signed = weights ^ SIGN_BITS if bits == 8 else weights
        return (k.let(self.as_integers(signed, 8)),)

    def start(self, offset: Expr, bits: int) -> Expr:
        return splat(0, self.lanes, "int32") if bits == 8 else offset


class SignedWeights(Arm):
    """Its multiplications take signed weights, which a table can give without a bias to remove."""

    def hold_levels(self, k: Builder, codes: list[list[Expr]], levels: Sequence[int], bits: int) -> Held:
        return [[(k.let(self.as_integers(self.look_up(k, word, levels), 8)),) for word in row] for row in codes]


class Neon(SignedWeights):
    """smull and smlal widen into 16 bits, which hold two 8-bit products or a whole group of 4-bit ones."""

    matmul_rows = 1  # each row has four independent sums already
    quantized_balance = 2.5

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int, words: range) -> list[list[Expr]]:
        return [self._row(k, weights, record, bits, words) for record in records]

    def _row(self, k: Builder, weights: Held, record: Array, bits: int, words: range) -> list[Expr]:
        sums: list[Expr] = []  # for the low and the high half of each column's register
        for word in words[::2]:
            first = self._products(k, weights[word], record[word])
            second = self._products(k, weights[word + 1], record[word + 1])
            pairs = add_each(k, first, second)
            if bits == 8:
                pairs = [_call("int32x4", "saddlp", half) for half in pairs]
            sums = add_each(k, sums, pairs) if sums else pairs
        dots = [_call(dtype_of(low), "addp", low, high) for low, high in zip(sums[::2], sums[1::2], strict=True)]
        if bits == 8:
            return dots
        return [_call("int32x4", "saddlp", dot) + record[self.offset_words[4]] for dot in dots]

    def _products(self, k: Builder, columns: list[Sequence[Expr]], word: Expr) -> list[Expr]:
        """Returns the products of one input word with the low and the high half of each column's register."""
        # If LLVM sees that both halves are equal, it moves each high half of the weights down instead of using smlal2.
        repeated = splat(tirx.reinterpret("float32", word), self.lanes)
        fenced = tirx.call_llvm_pure_intrin("float32x4", "llvm.arithmetic.fence", repeated)
        values = k.let(self.as_integers(fenced, 8))
        return [
            _call("int16x8", "smull", take_lanes(weights, half), take_lanes(values, half))
            for (weights,) in columns
            for half in _BYTE_HALVES
        ]


class DotProduct(SignedWeights):
    """sdot adds four signed products to each 32-bit lane."""

    quantized_balance = 6.0

    def micro_kernels(self, format: IntegerFormat) -> dict[int, Isa]:
        return {1: self.whole_panel(), 2: self, 3: self}

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        return _call("int32x4", "sdot", dot, weights[0], self.as_integers(values, 8))


class RowPairs(Arm):
    """usmmla multiplies two outputs by two rows over eight inputs, so input words are interleaved to that shape."""

    # These input words go together, so that two 4-bit words can be interleaved before they are unpacked.
    _WORD_PAIRS = ((0, 2), (1, 3), (4, 6), (5, 7))

    def decode(self, k: Builder, format: IntegerFormat, planes: Array, columns: Sequence[int]) -> list[list[Expr]]:
        """In the place of a pair's two words come both for the first two outputs, and both for the last two."""

        def interleave(first: Expr, second: Expr) -> list[Expr]:
            return [k.let(_pick(first, second, order)) for order in (_ZIP_LOW, _ZIP_HIGH)]

        words = super().decode(k, format, planes, columns)
        for index, column in enumerate(columns):
            for first, second in self._WORD_PAIRS:
                if format.bits == 4:
                    packed = [planes.load(word // 2 * PANEL + column, self.lanes) for word in (first, second)]
                    halves = [self.nibbles(half, high=bool(first % 2)) for half in interleave(*packed)]
                else:
                    halves = interleave(k.let(words[first][index]), k.let(words[second][index]))
                words[first][index], words[second][index] = halves
        return words

    def hold(self, k: Builder, words: list[list[Expr]], bits: int) -> Held:
        def as_bytes(*halves: Expr) -> Sequence[Expr]:
            return [k.let(self.as_integers(half, 8)) for half in halves]

        return [list(map(as_bytes, words[first], words[second])) for first, second in self._WORD_PAIRS]

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int, words: range) -> list[list[Expr]]:
        row_pair = (records[0], records[-1])  # an odd last row is paired with itself
        upper, lower = (record.load(INPUT_WORDS, self.lanes) for record in row_pair)

        def of_both_rows(index: int) -> Expr:
            lane = index - INPUT_WORDS
            return _pick(upper, lower, [lane, self.lanes + lane] * 2)

        offsets = k.let(self.offset(of_both_rows, bits, words))
        # By column, a 2 x 2 tile of sums for its first two outputs and one for its last two.
        sums = [[offsets] * 2 for _ in weights[0]]
        for columns, word_pair in zip(weights, self._WORD_PAIRS, strict=True):
            if word_pair[0] not in words:
                continue
            first_word = word_pair[0] // self.lanes * self.lanes
            upper, lower = (k.let(record.load(first_word, self.lanes)) for record in row_pair)
            order = [start + word - first_word for start in (0, self.lanes) for word in word_pair]
            values = k.let(self.as_integers(_pick(upper, lower, order), 8))
            for tiles, halves in zip(sums, columns, strict=True):
                for index, half in enumerate(halves):
                    tiles[index] = k.let(_call("int32x4", "usmmla", tiles[index], half, values))
        return [[_pick(low, high, range(row, 8, 2)) for low, high in sums] for row in range(len(records))]


class I8mm(Arm):
    """usdot takes the biased weights as they are stored."""

    quantized_balance = 8.0

    def micro_kernels(self, format: IntegerFormat) -> dict[int, Isa]:
        pairs = RowPairs()  # with fewer than four rows, interleaving the weights costs more instructions than it saves
        return {1: self.whole_panel(), 2: self, 3: self, 4: pairs, 5: pairs}

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        return (k.let(self.as_integers(weights, 8)),)

    def start(self, offset: Expr, bits: int) -> Expr:
        return offset

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        return _call("int32x4", "usdot", dot, weights[0], self.as_integers(values, 8))
