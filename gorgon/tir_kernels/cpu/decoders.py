"""The CPU's decoder for each class of weight format. Matmuls, experts and embeddings all read weights through these."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.formats.weights.floats import FloatFormat
from gorgon.formats.weights.integers import IntegerFormat
from gorgon.formats.weights.offset import OffsetFormat
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.formats.weights.symmetric import HalvesFormat, SymmetricFormat
from gorgon.formats.weights.table import TableFormat
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.isa.base import RECORD_SCALE, WHOLE_GROUP, Held
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.portable.integers import input_word, look_up

RowUpdate: TypeAlias = Callable[[Sequence[Index]], None]  # adds the held weights' products to the sums of those rows
_ByRow: TypeAlias = list[list[Expr]]  # registers by row, and then by column
_Dots: TypeAlias = Callable[[range, list[Array]], _ByRow]  # of the held weights, over some input words of some records
_ParameterRow: TypeAlias = Callable[[int, float], list[Expr]]  # loads a row of a block's parameters, times a factor
_Terms: TypeAlias = Callable[[list[Array]], _ByRow]
_Format = TypeVar("_Format", bound=WeightFormat)

_SUMMED_BITS = 4  # every instruction set has the offset for weights of this width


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
            inputs = [isa.broadcasts(k, records.view(row), range(group_size)) for row in rows]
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


class IntegerDecoder(WeightDecoder[IntegerFormat]):
    """A dot product over the inputs of one scale is an exact integer. That scale and the input's then multiply it."""

    @property
    def micro_kernels(self) -> dict[int, Isa]:
        return self._k.isa.micro_kernels(self.format)

    def hold(self, isa: Isa, block: Array, columns: list[Expr], records: Array, sums: Array) -> RowUpdate:
        k = self._k
        format = self.format
        width = isa.decoded_bits(format)

        # From an address of their own, the loads have constant offsets, and ARM can pair them.
        planes = block.pointer_to(columns[0], "int32", format.scales_start)
        parameters = block.pointer_to(format.scales_start + (columns[0] >> 1), "float16", 2 * PANEL)
        starts = range(0, len(columns) * isa.lanes, isa.lanes)
        weights = self._hold_codes(isa, isa.decode(k, format, planes, starts), width)

        def dots(words: range, inputs: list[Array]) -> _ByRow:
            return [[cast(dot, "float32") for dot in row] for row in isa.dots(k, weights, inputs, width, words)]

        def parameter_row(row: int, factor: float) -> list[Expr]:
            return [k.let(isa.to_float(k, parameters.load(row * PANEL + at, isa.lanes)) * factor) for at in starts]

        last_words = WHOLE_GROUP[-INPUT_WORDS // format.scale_rows :]
        scales = parameter_row(format.scale_rows - 1, self._scale_factor(width))
        second_terms = self._second_terms(isa, dots, parameter_row)

        def update(rows: Sequence[Index]) -> None:
            inputs = [records.view(row) for row in rows]
            terms = second_terms(inputs) if second_terms else None
            for index, (row, row_dots) in enumerate(zip(rows, dots(last_words, inputs), strict=True)):
                row_scale = k.let(isa.broadcast(k, inputs[index], RECORD_SCALE, "float32"))
                for place, (column, scale, dot) in enumerate(zip(columns, scales, row_dots, strict=True)):
                    total = sums.load((row, column), isa.lanes)
                    if terms:
                        sums[row, column] = fma(fma(dot, scale, terms[index][place]), row_scale, total)
                    else:
                        sums[row, column] = fma(dot, scale * row_scale, total)

        return update

    def output_reader(self, block: Array, column: Expr) -> Callable[[Expr], Expr]:
        k = self._k
        format = self.format
        parameters = block.pointer_to(format.scales_start, "float16", 2 * PANEL)
        words = k.scratch("int32", INPUT_WORDS)
        for index in range(INPUT_WORDS):
            words[index] = self._biased_word(block, index, column)
        scales = k.scratch("float32", format.scale_rows)
        for row in range(format.scale_rows):
            scales[row] = cast(parameters[row * PANEL + column], "float32")
        offset = k.let(cast(parameters[format.scale_rows * PANEL + column], "float32")) if format.has_offsets else None

        def weight(index: Expr) -> Expr:
            biased = (words[index >> 2] >> ((index & 3) * 8)) & 0xFF
            scaled = cast(biased - 2 ** (format.decoded_bits - 1), "float32") * scales[index // format.scale_group]
            return scaled if offset is None else scaled + offset

        return weight

    def _hold_codes(self, isa: Isa, codes: list[list[Expr]], width: int) -> Held:
        return isa.hold(self._k, codes, width)

    def _second_terms(self, isa: Isa, dots: _Dots, parameter_row: _ParameterRow) -> _Terms | None:
        """Returns the code for what a format adds to its last scaled dot product, before the input's scale applies."""
        return None

    def _scale_factor(self, width: int) -> float:
        """Returns what turns a stored scale into that of weights which are decoded to `width` bits."""
        return 2.0 ** (self.format.decoded_bits - width)

    def _biased_word(self, block: Array, index: int, column: Expr) -> Expr:
        return input_word(self.format, block, index, column, lanes=1, decoded_bits=self.format.decoded_bits)


class HalvesDecoder(IntegerDecoder):
    def _second_terms(self, isa: Isa, dots: _Dots, parameter_row: _ParameterRow) -> _Terms:
        scales = parameter_row(0, self._scale_factor(isa.decoded_bits(self.format)))

        def first_halves(inputs: list[Array]) -> _ByRow:
            rows = dots(WHOLE_GROUP[: INPUT_WORDS // 2], inputs)
            return [[self._k.let(dot * scale) for dot, scale in zip(row, scales, strict=True)] for row in rows]

        return first_halves


class OffsetDecoder(IntegerDecoder):
    """An offset adds itself times the sum of the group's inputs. The input's record has that sum times -bias."""

    def _second_terms(self, isa: Isa, dots: _Dots, parameter_row: _ParameterRow) -> _Terms:
        k = self._k
        offsets = parameter_row(1, -1 / 2 ** (_SUMMED_BITS - 1))

        def offset_terms(inputs: list[Array]) -> _ByRow:
            word = isa.offset_words[_SUMMED_BITS]
            sums = [k.let(cast(isa.broadcast(k, record, word), "float32")) for record in inputs]
            return [[offset * total for offset in offsets] for total in sums]

        return offset_terms


class TableDecoder(IntegerDecoder):
    """One byte shuffle turns a register of codes into their levels."""

    format: TableFormat

    def _hold_codes(self, isa: Isa, codes: list[list[Expr]], width: int) -> Held:
        return isa.hold_levels(self._k, codes, self.format.table, width)

    def _scale_factor(self, width: int) -> float:
        return 1.0

    def _biased_word(self, block: Array, index: int, column: Expr) -> Expr:
        bias = 2 ** (self.format.decoded_bits - 1)
        return look_up(
            self._k, super()._biased_word(block, index, column), [bias + level for level in self.format.table]
        )


DECODERS: dict[type[WeightFormat], type[WeightDecoder[Any]]] = {
    FloatFormat: FloatDecoder,
    SymmetricFormat: IntegerDecoder,
    HalvesFormat: HalvesDecoder,
    OffsetFormat: OffsetDecoder,
    TableFormat: TableDecoder,
}


def decoder_for(k: CpuBuilder, format: WeightFormat) -> WeightDecoder[WeightFormat]:
    return DECODERS[type(format)](k, format)
