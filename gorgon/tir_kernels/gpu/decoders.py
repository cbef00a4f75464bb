"""A GPU's decoder for each class of weight format. Weights lie as they do for CPUs, and are read as int32 words.

These read one weight at a time. A back end subclasses them with what its matmuls need, so that it still has one
decoder for each format.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.formats.weights.floats import FloatFormat
from gorgon.formats.weights.integers import PARAMETER_ROW, IntegerFormat
from gorgon.formats.weights.offset import OffsetFormat
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.formats.weights.symmetric import HalvesFormat, SymmetricFormat
from gorgon.formats.weights.table import TableFormat
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, equal, select
from gorgon.tir_kernels.portable.integers import input_word

if TYPE_CHECKING:
    from gorgon.tir_kernels.gpu.builder import GpuBuilder

_Format_co = TypeVar("_Format_co", bound=WeightFormat, covariant=True)
_IntegerFormat_co = TypeVar("_IntegerFormat_co", bound=IntegerFormat, covariant=True)
_Decoder = TypeVar("_Decoder")

BYTE_BIAS = 128  # makes an int8 unsigned

_WORD_BYTES = 4


class GpuDecoder(ABC, Generic[_Format_co]):
    def __init__(self, k: "GpuBuilder", format: _Format_co) -> None:
        self._k = k
        self.format = format

    @property
    def block_words(self) -> int:
        """The size of one of the format's blocks."""
        return self.format.block_size * np.dtype(self.format.dtype).itemsize // _WORD_BYTES

    def declare(self, name: str, outputs: int, inputs: int, stack: tuple[int, ...] = ()) -> Array:
        """Declares an operand that is a packed matrix, or a stack of them, as [..., panel, word]."""
        panels, groups, _ = self.format.packed_shape(outputs, inputs)
        return self._k.operand(name, "int32", (*stack, panels, groups * self.block_words))

    @abstractmethod
    def weight(self, panel: Array, column: Expr, index: Expr) -> Expr:
        """Returns, as a float32, the weight that the panel's output number `column` has for input `index`."""

    def _half(self, words: Array, start: Index, column: Expr) -> Expr:
        """Reads one of the 32 float16 values that lie from word `start` on."""
        return self._k.unpack_half(words[start + (column >> 1)] >> ((column & 1) * 16))


class GpuFloatDecoder(GpuDecoder[FloatFormat]):
    """Reads float16 only. A panel is [input][32 outputs]."""

    def __init__(self, k: "GpuBuilder", format: FloatFormat) -> None:
        if format.dtype != "float16":
            raise no_decoder(format)
        super().__init__(k, format)

    def weight(self, panel: Array, column: Expr, index: Expr) -> Expr:
        return self._half(panel, index * (PANEL // 2), column)


class GpuIntegerDecoder(GpuDecoder[_IntegerFormat_co]):
    """Reads the formats whose levels are evenly spaced: weight = scale * level, plus any offset."""

    def weight(self, panel: Array, column: Expr, index: Expr) -> Expr:
        format = self.format
        block = panel.view(index // format.group_size * self.block_words, shape=(self.block_words,))
        scale = self._half(block, self._scales_start(index % format.group_size), column)
        scaled = scale * cast(self._integer(block, column, index), "float32")
        return scaled + self._half(block, self._offsets_start, column) if format.has_offsets else scaled

    def _scales_start(self, index: Expr) -> Index:
        """Returns the word of a block at which the scales for its input `index` start."""
        format = self.format
        row = index // format.scale_group if format.scale_rows > 1 else 0
        return format.scales_start + row * PARAMETER_ROW

    @property
    def _offsets_start(self) -> int:
        return self.format.scales_start + self.format.scale_rows * PARAMETER_ROW

    def _integer(self, block: Array, column: Expr, index: Expr) -> Expr:
        """Returns the signed integer that the stored scale multiplies."""
        decoded_bits = self.format.decoded_bits
        return self._code(block, column, index, decoded_bits) - 2 ** (decoded_bits - 1)

    def _code(self, block: Array, column: Expr, index: Expr, bits: int) -> Expr:
        """Returns a weight's code, widened to that many bits."""
        words = [input_word(self.format, block, number, column, 1, bits) for number in range(INPUT_WORDS)]
        return self._pick_byte(words, index % self.format.group_size)

    def _pick_byte(self, words: Sequence[Index], index: Expr) -> Expr:
        """The index is known only at run time, and the words lie in no array."""
        word = self._k.register(0)
        for number, candidate in enumerate(words):
            word.value = select(equal(index >> 2, number), candidate, word.value)
        return (word.value >> ((index & 3) * 8)) & 0xFF


class GpuTableDecoder(GpuIntegerDecoder[TableFormat]):
    def _integer(self, block: Array, column: Expr, index: Expr) -> Expr:
        code = self._k.let(self._code(block, column, index, self.format.bits))
        biased_levels = as_words([level + BYTE_BIAS for level in self.format.table])
        return self._pick_byte(biased_levels, code) - BYTE_BIAS


DECODERS: dict[type[WeightFormat], type[GpuDecoder[Any]]] = {
    FloatFormat: GpuFloatDecoder,
    SymmetricFormat: GpuIntegerDecoder,
    HalvesFormat: GpuIntegerDecoder,
    OffsetFormat: GpuIntegerDecoder,
    TableFormat: GpuTableDecoder,
}


def as_words(unsigned_bytes: Sequence[int]) -> list[int]:
    """Returns the int32 words that hold those bytes, the first of each four in its lowest bits."""
    return np.array(unsigned_bytes, np.uint8).view("<i4").tolist()


def find_decoder(table: Mapping[type[WeightFormat], _Decoder], format: WeightFormat) -> _Decoder:
    if type(format) not in table:
        raise no_decoder(format)
    return table[type(format)]


def no_decoder(format: WeightFormat) -> GorgonError:
    return GorgonError(f"this GPU has no decoder for {format.name} weights; choose another format, or use the CPU")
