"""A GPU's decoder for each class of weight format. Weights lie as they do for CPUs, and are read as int32 words.

These read one weight at a time. A back end subclasses them with what its matmuls need, so that it still has one
decoder for each format.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from gorgon.errors import GorgonError
from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.formats.weights.floats import FloatFormat
from gorgon.formats.weights.planes import INPUT_WORDS
from gorgon.formats.weights.symmetric import SymmetricFormat
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, equal, select
from gorgon.tir_kernels.portable.integers import input_word

if TYPE_CHECKING:
    from gorgon.tir_kernels.gpu.builder import GpuBuilder

_Format_co = TypeVar("_Format_co", bound=WeightFormat, covariant=True)
_Decoder = TypeVar("_Decoder")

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
            raise _no_decoder(format)
        super().__init__(k, format)

    def weight(self, panel: Array, column: Expr, index: Expr) -> Expr:
        return self._half(panel, index * (PANEL // 2), column)


class GpuSymmetricDecoder(GpuDecoder[SymmetricFormat]):
    def weight(self, panel: Array, column: Expr, index: Expr) -> Expr:
        format = self.format
        block_start = index // format.group_size * self.block_words
        scale = self._half(panel, block_start + format.scales_start, column)
        block = panel.view(block_start, shape=(self.block_words,))
        word = self._k.register(0)
        for number in range(INPUT_WORDS):  # each input word has its own code, and the index is known only at run time
            is_wanted = equal((index >> 2) & (INPUT_WORDS - 1), number)
            candidate = input_word(format, block, number, column, lanes=1, decoded_bits=format.decoded_bits)
            word.value = select(is_wanted, candidate, word.value)
        biased = (word.value >> ((index & 3) * 8)) & 0xFF
        return scale * cast(biased - 2 ** (format.decoded_bits - 1), "float32")


DECODERS: dict[type[WeightFormat], type[GpuDecoder[Any]]] = {
    FloatFormat: GpuFloatDecoder,
    SymmetricFormat: GpuSymmetricDecoder,
}


def find_decoder(table: Mapping[type[WeightFormat], _Decoder], format: WeightFormat) -> _Decoder:
    if type(format) not in table:
        raise _no_decoder(format)
    return table[type(format)]


def _no_decoder(format: WeightFormat) -> GorgonError:
    return GorgonError(f"this GPU has no decoder for {format.name} weights; choose another format, or use the CPU")
