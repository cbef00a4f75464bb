"""What a kernel asks of an instruction set, with answers in plain vector arithmetic that suit any CPU.

The heart of it is the int8 dot product of one quantisation group. A lane stands for one output, and holds a word of
four weights. It meets a word of four inputs, which is repeated in every lane. Weights are stored with a bias that makes
them unsigned, and the input's record carries the offset that takes the bias out of the sum again.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, TypeAlias

import numpy as np
from tvm import tirx

from gorgon.formats.weights.integers import IntegerFormat
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder
from gorgon.tir_kernels.dsl.expressions import Expr, as_int32, bits, cast, element_type, lanes_of, vector_type
from gorgon.tir_kernels.dsl.vector import splat
from gorgon.tir_kernels.portable import integers

# A quantised input's record for one group is INPUT_WORDS words of four int8 values, and then these words.
RECORD_SCALE = INPUT_WORDS  # a float32
RECORD_HALF_OFFSET = INPUT_WORDS + 3  # as an offset, but for the first half of the group; see `offset_words`
RECORD_WORDS = INPUT_WORDS + 4

WHOLE_GROUP = range(INPUT_WORDS)

SIGN_BITS = as_int32(0x80808080)  # flipping them turns four bytes with a bias of 128 into signed ones

# A float16's bits, moved up by 13 and masked, are those of a float32 that is 2**112 times too small.
_HALF_SHIFT = 13
_HALF_MASK = as_int32(0x8FFFFFFF)
_HALF_FACTOR = 2.0**112

Held: TypeAlias = list[list[Sequence[Expr]]]  # a block's weights in registers: by input word, by column, in parts


def add_each(k: Builder, first: list[Expr], second: list[Expr]) -> list[Expr]:
    return [k.let(a + b) for a, b in zip(first, second, strict=True)]


class Isa:
    """The portable variant, and the base of the others."""

    lanes = 4  # float32 values in a register
    matmul_columns = 1  # registers of outputs whose weights a matmul holds at once
    matmul_rows = 2  # rows that it interleaves, to hide the latency of its instructions
    attention_lanes = 16  # keys, or elements of a value, that attention holds at once
    attention_queries = 2  # queries that share them
    # For each width of weights that `dots` takes, the word of a record that holds -bias * sum(values).
    offset_words: ClassVar[dict[int, int]] = {8: RECORD_SCALE + 1, 4: RECORD_SCALE + 2}
    halves_bits = 8  # the width of weights that RECORD_HALF_OFFSET is for
    flips_signs = False  # whether the input of 8-bit weights is packed as `flips` describes
    prefetches: tuple[tuple[int, int], ...] = ((2, 1728),)  # of weights: the cache level, and how many bytes ahead
    # For the planner's `DevicePrior`. Those of AVX2 and AVX-512 are measured, and the others estimated from them.
    quantized_balance = 1.5
    float_balance = 1.0

    def decoded_bits(self, format: IntegerFormat) -> int:
        """Returns the width of the weights that `dots` takes. Narrower codes are padded with zeros below."""
        return 4 if format.level_bits == 4 else 8

    def micro_kernels(self, format: IntegerFormat) -> "dict[int, Isa]":
        """Returns ways to the same integer sums, each under the number of rows from which it is the fastest.

        One that serves a single number of rows is compiled for it, without a loop over rows.
        """
        return {1: self}

    def to_float(self, k: Builder, value: Expr) -> Expr:
        """Widens finite float16 lanes by moving bits, since a cast may become one library call per lane."""
        if element_type(value) != "float16":
            return value
        words = k.let(cast(tirx.reinterpret(vector_type("int16", lanes_of(value)), value), "int32"))
        return bits((words << _HALF_SHIFT) & _HALF_MASK, "float32") * _HALF_FACTOR

    def broadcasts(self, k: Builder, record: Array, words: range) -> Iterator[Expr]:
        """Yields those words of a record, each repeated in every lane."""
        for index in words:
            yield k.let(splat(record[index], self.lanes, record.dtype))

    def broadcast(self, k: Builder, record: Array, index: int, dtype: str = "int32") -> Expr:
        """Returns one of a quantised record's last words, repeated in every lane."""
        return splat(bits(record[index], dtype), self.lanes, dtype)

    def decode(self, k: Builder, format: IntegerFormat, planes: Array, columns: Sequence[int]) -> list[list[Expr]]:
        """Returns a register of biased weights, or of a table's codes, for each input word and each of the columns."""
        width = self.decoded_bits(format)
        return [
            [integers.input_word(format, planes, index, column, self.lanes, width, self.nibbles) for column in columns]
            for index in range(INPUT_WORDS)
        ]

    def nibbles(self, words: Expr, high: bool) -> Expr:
        """Returns the low or the high half of each byte."""
        return integers.nibbles(words, high)

    def hold(self, k: Builder, words: list[list[Expr]], bits: int) -> Held:
        """Does the work on a block's weights, given by input word and by column, that all rows can share."""
        return [[self.prepare(k, word, bits) for word in columns] for columns in words]

    def hold_levels(self, k: Builder, codes: list[list[Expr]], levels: Sequence[int], bits: int) -> Held:
        """Is `hold` for the codes of a table of those levels."""
        biased = [level + 2 ** (bits - 1) for level in levels]
        return self.hold(k, [[self.look_up(k, word, biased) for word in columns] for columns in codes], bits)

    def look_up(self, k: Builder, codes: Expr, table: Sequence[int]) -> Expr:
        """Replaces each byte with its entry in a table of 16 unsigned ones."""
        return integers.look_up(k, codes, table)

    def table_register(self, table: Sequence[int]) -> Expr:
        """Returns the table's bytes, repeated to fill a register."""
        words = np.resize(np.array(table).astype(np.uint8).view(np.int32), self.lanes)
        lanes = [tirx.const(lane, "int32") for lane in range(self.lanes)]
        return self.as_integers(tirx.Shuffle([tirx.const(int(word), "int32") for word in words], lanes), 8)

    def offset(self, read: Callable[[int], Expr], bits: int, words: range) -> Expr:
        """Returns what takes the weights' bias out of a dot product. `read` gives a word of the record."""
        narrower = max(width for width in self.offset_words if width <= bits)
        whole = read(self.offset_words[narrower])
        if words == WHOLE_GROUP:
            return whole << (bits - narrower) if narrower < bits else whole
        return whole - read(RECORD_HALF_OFFSET) if words.start else read(RECORD_HALF_OFFSET)

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int, words: range) -> list[list[Expr]]:
        """Returns the exact dot products over those input words, as int32 lanes, by row and then by column."""
        offsets = [k.let(self.offset(partial(self.broadcast, k, record), bits, words)) for record in records]
        dots = [[self.start(offset, bits)] * len(weights[0]) for offset in offsets]
        inputs = [self.broadcasts(k, record, words) for record in records]
        for columns in weights[words.start : words.stop]:
            for row_dots, row_words in zip(dots, inputs, strict=True):
                values = next(row_words)
                for column, held in enumerate(columns):
                    row_dots[column] = k.let(self.accumulate(k, row_dots[column], held, values, bits))
        return dots

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        """Returns the parts that `accumulate` wants of one register of weights: here, its even and its odd bytes."""
        halves = self.as_integers(weights, 16)
        return k.let(halves & 0xFF), k.let((halves >> 8) & 0xFF)

    def start(self, offset: Expr, bits: int) -> Expr:
        """Returns an empty dot product. `offset` undoes the weights' bias."""
        return offset

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        """Adds to each lane the products of its four weights and the four int8 `values`."""
        halves = self.as_integers(values, 16)
        even = weights[0] * ((halves << 8) >> 8)
        odd = weights[1] * (halves >> 8)
        for products in [even, odd] if bits == 8 else [even + odd]:  # 16 bits hold the sum of two 4-bit products
            pairs = k.let(self.as_integers(products, 32))
            dot = dot + ((pairs << 16) >> 16) + (pairs >> 16)
        return dot

    def integer_type(self, bits: int) -> str:
        """Returns the type of a register that is full of integers of that width."""
        return f"int{bits}x{self.lanes * 32 // bits}"

    def as_integers(self, register: Expr, bits: int) -> Expr:
        return tirx.reinterpret(self.integer_type(bits), register)
