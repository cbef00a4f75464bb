"""What a kernel asks of an instruction set, with answers in plain vector arithmetic that suit any CPU."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from tvm import tirx

from gorgon.formats.weights.layout import RECORD_OFFSET, RECORD_VALUES, WeightFormat
from gorgon.tir_kernels.cpu.kv_cache import CacheShape
from gorgon.tir_kernels.cpu.packing import packed_type
from gorgon.tir_kernels.cpu.recurrence import Rule
from gorgon.tir_kernels.cpu.recurrent_state import unit_shape
from gorgon.tir_kernels.dsl import vector
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, cast, lanes_of, vector_type

Held: TypeAlias = list[list[Sequence[Expr]]]  # a block's weights in registers, by word and then by column


class Isa:
    lanes = 4  # float32 values in a register
    matmul_columns = 1  # registers of output columns whose weights a matmul holds at once
    matmul_rows = 2  # rows that it interleaves, to hide instruction latency
    attention_lanes = 16  # keys, or values' elements, that attention holds at once
    attention_queries = 2  # queries that share them
    many_rows: "tuple[int, Isa] | None" = None  # from this many rows on, another way to the same integer sums
    prefetches: tuple[tuple[int, int], ...] = ((2, 1728),)  # of weights: the cache level, and how many bytes ahead

    def kernel(self, make: Callable[..., Kernel], *options: Any) -> Kernel:
        """A GPU answers this and the next three with schedules and layouts of its own."""
        return make(*options)

    def packed_type(self, rows: Expr, size: int, quantized: bool) -> tuple[str, tuple[Expr, ...]]:
        return packed_type(rows, size, quantized)

    def unit_shape(self, rule: Rule) -> tuple[int, ...]:
        return unit_shape(rule)

    def page_shape(self, shape: CacheShape) -> tuple[int, ...]:
        return shape.page_shape

    def decoded_bits(self, format: WeightFormat) -> int:
        """Of the integers that a dot product sees. With fewer than the format's, its low zero bits are left out."""
        return format.decoded_bits

    def to_float(self, k: Builder, value: Expr) -> Expr:
        """Widens finite float16 lanes by moving bits, since a cast may become one library call per lane."""
        if not str(value.ty.dtype).startswith("float16"):
            return value
        words = k.let(cast(tirx.reinterpret(vector_type("int16", lanes_of(value)), value), "int32"))
        return vector.bits((words << 13) & (0x8FFFFFFF - 2**32), "float32") * 2.0**112

    def broadcasts(self, k: Builder, record: Array, count: int) -> Iterator[Expr]:
        """The first `count` words of a packed row, each repeated in every lane."""
        for index in range(count):
            yield k.let(vector.splat(record[index], self.lanes, record.dtype))

    def nibbles(self, words: Expr, high: bool) -> Expr:
        """The low or the high half of each byte."""
        return (words >> 4 * high) & 0x0F0F0F0F

    def hold(self, k: Builder, words: list[list[Expr]], bits: int) -> Held:
        return [[self.prepare(k, word, bits) for word in columns] for columns in words]

    def dots(self, k: Builder, weights: Held, records: list[Array], bits: int) -> list[list[Expr]]:
        """The exact dot products of a group, as int32 lanes, by row and then by column."""
        offsets = [k.let(record[RECORD_OFFSET[bits]]) for record in records]
        dots = [[self.start(offset, bits)] * len(weights[0]) for offset in offsets]
        inputs = [self.broadcasts(k, record, RECORD_VALUES) for record in records]
        for held in weights:
            for row, values in enumerate(map(next, inputs)):
                dots[row] = [
                    k.let(self.accumulate(k, dot, weight, values, bits))
                    for dot, weight in zip(dots[row], held, strict=True)
                ]
        return dots

    def prepare(self, k: Builder, weights: Expr, bits: int) -> Sequence[Expr]:
        """Work on a word of four biased weights per lane that all rows can share."""
        halves = self.view(weights, 16)
        return k.let(halves & 0xFF), k.let((halves >> 8) & 0xFF)

    def start(self, offset: Expr, bits: int) -> Expr:
        """An empty dot product. `offset` undoes the weights' bias."""
        return vector.splat(offset, self.lanes, "int32")

    def accumulate(self, k: Builder, dot: Expr, weights: Sequence[Expr], values: Expr, bits: int) -> Expr:
        """Adds the products of four int8 `values`, repeated in each lane, and the lane's weights."""
        halves = self.view(values, 16)
        products = [weights[0] * ((halves << 8) >> 8), weights[1] * (halves >> 8)]
        for product in products if bits == 8 else [products[0] + products[1]]:
            pairs = k.let(self.view(product, 32))
            dot = dot + ((pairs << 16) >> 16) + (pairs >> 16)
        return dot

    def integers(self, bits: int) -> str:
        return f"int{bits}x{self.lanes * 32 // bits}"

    def view(self, register: Expr, bits: int) -> Expr:
        return tirx.reinterpret(self.integers(bits), register)
