"""The CPU's decoder for each class of weight format. Matmuls, experts and embeddings all read weights through these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.formats.weights.floats import FloatFormat
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.formats.weights.symmetric import SymmetricFormat
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.isa.base import RECORD_SCALE
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.portable.integers import input_word

RowUpdate: TypeAlias = Callable[[Sequence[Index]], None]  # adds the held weights' products to the sums of those rows
_Format = TypeVar("_Format", bound=WeightFormat)


class WeightDecoder(ABC, Generic[_Format]):
    def __init__(self, k: CpuBuilder, format: _Format) -> None:
        self._k = k
        self.format = format

    @property
    def micro_kernels(self) -> dict[int, Isa]:
        """Ways to the same bits, each under the number of rows from which it is the fastest."""
        return {1: self._k.isa}

    @abstractmethod
    def hold(self, isa: Isa, block: Array, columns: list[Expr], records: Array, sums: Array) -> RowUpdate:
        """Decodes a register's worth of outputs from each of `columns` on, and returns the code that uses them.

        `records` is the packed input of this group by row, and `sums` is [row][PANEL].
        """

    @abstractmethod
    def output_reader(self, block: Array, column: Expr) -> Callable[[Expr], Expr]:
        """Returns the code that gives one output's weight, as a float32, for an input of the group."""


class FloatDecoder(WeightDecoder[FloatFormat]):
    def hold(self, isa: Isa, block: Array, columns: list[Expr], records: Array, sums: Array) -> RowUpdate:
        k = self._k
        group_size = self.format.group_size

        def load(index: int, column: Expr) -> Expr:
            return k.let(isa.to_float(k, block.load(index * PANEL + column, isa.lanes)))

        weights = [[load(index, column) for column in columns] for index in range(group_size)]

        def update(rows: Sequence[Index]) -> None:
            totals = [[k.let(sums.load((row, column), isa.lanes)) for column in columns] for row in rows]
            inputs = [isa.broadcasts(k, records.view(row), group_size) for row in rows]
            for held in weights:
                for row_totals, values in zip(totals, inputs, strict=True):
                    value = next(values)
                    for index, weight in enumerate(held):
                        row_totals[index] = k.let(fma(weight, value, row_totals[index]))
            for row, row_totals in zip(rows, totals, strict=True):
                for column, total in zip(columns, row_totals, strict=True):
                    sums[row, column] = total

        return update

    def output_reader(self, block: Array, column: Expr) -> Callable[[Expr], Expr]:
        return lambda index: cast(block[index * PANEL + column], "float32")


class SymmetricDecoder(WeightDecoder[SymmetricFormat]):
    """A group's dot product is an exact integer. It is then scaled by the weights' scale and by the input's."""

    @property
    def micro_kernels(self) -> dict[int, Isa]:
        return self._k.isa.micro_kernels(self.format)

    def hold(self, isa: Isa, block: Array, columns: list[Expr], records: Array, sums: Array) -> RowUpdate:
        k = self._k
        format = self.format
        width = isa.decoded_bits(format)

        # From an address of their own, the loads have constant offsets, and ARM can pair them.
        planes = block.pointer_to(columns[0], "int32", format.scales_start)
        halves = block.pointer_to(format.scales_start + (columns[0] >> 1), "float16", PANEL)
        starts = range(0, len(columns) * isa.lanes, isa.lanes)
        weights = isa.hold(k, isa.decode(k, format, planes, starts), width)
        factor = 2.0 ** (format.decoded_bits - width)
        scales = [k.let(isa.to_float(k, halves.load(start, isa.lanes)) * factor) for start in starts]

        def update(rows: Sequence[Index]) -> None:
            inputs = [records.view(row) for row in rows]
            for row, record, dots in zip(rows, inputs, isa.dots(k, weights, inputs, width), strict=True):
                row_scale = k.let(isa.broadcast(k, record, RECORD_SCALE, "float32"))
                for column, column_scale, dot in zip(columns, scales, dots, strict=True):
                    total = sums.load((row, column), isa.lanes)
                    sums[row, column] = fma(cast(dot, "float32"), column_scale * row_scale, total)

        return update

    def output_reader(self, block: Array, column: Expr) -> Callable[[Expr], Expr]:
        k = self._k
        format = self.format
        scale_bits = block[format.scales_start + (column >> 1)] >> ((column & 1) * 16)
        scale = k.let(cast(tirx.reinterpret("float16", cast(scale_bits, "int16")), "float32"))
        words = k.scratch("int32", INPUT_WORDS)
        for index in range(INPUT_WORDS):
            words[index] = input_word(format, block, index, column, lanes=1, decoded_bits=format.decoded_bits)

        def weight(index: Expr) -> Expr:
            biased = (words[index >> 2] >> ((index & 3) * 8)) & 0xFF
            return cast(biased - 2 ** (format.decoded_bits - 1), "float32") * scale

        return weight


DECODERS: dict[type[WeightFormat], type[WeightDecoder[Any]]] = {
    FloatFormat: FloatDecoder,
    SymmetricFormat: SymmetricDecoder,
}


def decoder_for(k: CpuBuilder, format: WeightFormat) -> WeightDecoder[WeightFormat]:
    return DECODERS[type(format)](k, format)
