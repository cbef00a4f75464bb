"""int8 dot products on 64-bit ARM. Half of the 32 registers hold a group's weights for eight outputs."""

import functools
from collections.abc import Iterator, Sequence

from tvm import tirx

from gorgon.formats.weights.layout import RECORD_OFFSET
from gorgon.tir_kernels.cpu.isa.base import Held, Isa
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, cast
from gorgon.tir_kernels.dsl.vector import shuffle, splat


def _call(result: str, name: str, *operands: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin(result, f"llvm.aarch64.neon.{name}", *operands)


def _pick(first: Expr, second: Expr, *lanes: int) -> Expr:
    """Lanes of two registers, counted through both."""
    return tirx.Shuffle([first, second], [tirx.const(lane, "int32") for lane in lanes])


class Arm(Isa):
    matmul_columns = 2
    attention_queries = 5

    def to_float(self, k: Builder, value: Expr) -> Expr:
        return cast(value, "float32")

    def broadcasts(self, k: Builder, record: Array, count: int) -> Iterator[Expr]:
        """One load serves four words, since a multiplication can name a lane."""
        for start in range(0, count, self.lanes):
            words = k.let(record.load(start, self.lanes))
            for lane in range(self.lanes):
                yield k.let(splat(shuffle(words, range(lane, lane + 1)), self.lanes, record.dtype))

    def nibbles(self, words: Expr, high: bool) -> Expr:
        if not high:
            return super().nibbles(words, high)
        return self.view(tirx.reinterpret("uint8x16", words) >> splat(4, 16, "uint8"), 32)

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        """As signed bytes: 8-bit weights lose their bias, and 4-bit ones fit with it."""
        return (k.let(self.view(weights ^ (0x80808080 - 2**32) if bits == 8 else weights, 8)),)

    def start(self, offset: Expr, bits: int) -> Expr:
        return super().start(0 if bits == 8 else offset, bits)


class Neon(Arm):
    """Widening multiplications into 16 bits, which hold two 8-bit products or a whole group of 4-bit ones."""

    matmul_rows = 1  # each row has four independent sums already

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int) -> list[list[Expr]]:
        return [self._row(k, weights, record, bits) for record in records]

    def _row(self, k: Builder, weights: Held, record: Array, bits: int) -> list[Expr]:
        products = (self._products(k, held, record[index]) for index, held in enumerate(weights))
        pairs = (self._add(k, first, next(products)) for first in products)
        if bits == 8:
            pairs = ([_call("int32x4", "saddlp", half) for half in pair] for pair in pairs)
        sums = functools.reduce(functools.partial(self._add, k), pairs)
        columns = [_call(str(low.ty.dtype), "addp", low, high) for low, high in zip(sums[::2], sums[1::2], strict=True)]
        return columns if bits == 8 else [_call("int32x4", "saddlp", dot) + record[RECORD_OFFSET[4]] for dot in columns]

    def _products(self, k: Builder, weights: list[Sequence[Expr]], word: Expr) -> list[Expr]:
        """Of the low and the high half of each column's register."""
        # If LLVM sees that both halves are equal, it moves each high half of the weights down instead of using smlal2.
        repeated = splat(tirx.reinterpret("float32", word), self.lanes)
        values = k.let(self.view(tirx.call_llvm_pure_intrin("float32x4", "llvm.arithmetic.fence", repeated), 8))
        return [
            _call("int16x8", "smull", shuffle(weight, half), shuffle(values, half))
            for (weight,) in weights
            for half in (range(8), range(8, 16))
        ]

    def _add(self, k: Builder, first: list[Expr], second: list[Expr]) -> list[Expr]:
        return [k.let(a + b) for a, b in zip(first, second, strict=True)]


class DotProduct(Arm):
    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        return _call("int32x4", "sdot", dot, weights[0], self.view(values, 8))


class RowPairs(Arm):
    """usmmla multiplies two outputs by two rows over eight inputs, so words are interleaved to that shape."""

    _WORDS = ((0, 2), (1, 3), (4, 6), (5, 7))  # paired so that two 4-bit words can be interleaved before unpacking

    def hold(self, k: Builder, words: list[list[Expr]], bits: int) -> Held:
        def interleaved(first: Expr, second: Expr) -> Sequence[Expr]:
            first, second = k.let(first), k.let(second)
            return [k.let(self.view(_pick(first, second, *lanes), 8)) for lanes in ((0, 4, 1, 5), (2, 6, 3, 7))]

        return [list(map(interleaved, words[first], words[second])) for first, second in self._WORDS]

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int) -> list[list[Expr]]:
        pair = records[0], records[-1]  # an odd last row is paired with itself
        offsets = [k.let(splat(record[RECORD_OFFSET[bits]], self.lanes, "int32")) for record in pair]
        sums = [[k.let(_pick(offsets[0], offsets[1], 0, 4, 1, 5))] * 2 for _ in weights[0]]
        for held, words in zip(weights, self._WORDS, strict=True):
            upper, lower = (k.let(record.load(words[0] // 4 * 4, self.lanes)) for record in pair)
            values = k.let(self.view(_pick(upper, lower, *(row + word % 4 for row in (0, 4) for word in words)), 8))
            sums = [
                [k.let(_call("int32x4", "usmmla", total, half, values)) for total, half in zip(*column, strict=True)]
                for column in zip(sums, held, strict=True)
            ]
        return [[_pick(low, high, *range(row, 8, 2)) for low, high in sums] for row in range(len(records))]


class I8mm(Arm):
    """usdot takes the biased weights as they are stored."""

    many_rows = 4, RowPairs()  # with fewer, interleaving the weights costs more instructions than it saves

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        return (k.let(self.view(weights, 8)),)

    def start(self, offset: Expr, bits: int) -> Expr:
        return splat(offset, self.lanes, "int32")

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        return _call("int32x4", "usdot", dot, weights[0], self.view(values, 8))
