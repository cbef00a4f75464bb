"""CUDA's decoder for each class of weight format. Matmuls, experts and embeddings all read weights through these.

To a GPU's plain decoders they add the way from shared memory to the A fragments of `mma`. A warp decodes a slab: one
panel's 32 outputs for one group of 32 inputs. Lane 4 g + t gets the outputs 4 g to 4 g + 3, and for each of them four
pairs of inputs, as float16. Those are the pairs that word t of the four chunks of `gpu.packing` holds, so a format's
`input_packing` is whichever order lets a lane read its weights where they lie.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.formats.weights.floats import FloatFormat
from gorgon.formats.weights.integers import IntegerFormat
from gorgon.formats.weights.offset import OffsetFormat
from gorgon.formats.weights.planes import EACH_BYTE, NIBBLE_PLANES
from gorgon.formats.weights.symmetric import HalvesFormat, SymmetricFormat
from gorgon.formats.weights.table import TableFormat
from gorgon.tir_kernels.cuda import ptx, table_lookup
from gorgon.tir_kernels.cuda.halves import MAGIC, as_halves
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, as_int32, select
from gorgon.tir_kernels.gpu.block_row import GROUP, RUN
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.decoders import (
    BYTE_BIAS,
    GpuDecoder,
    GpuFloatDecoder,
    GpuIntegerDecoder,
    GpuTableDecoder,
    no_decoder,
)
from gorgon.tir_kernels.gpu.packing import CHUNKS
from gorgon.tir_kernels.gpu.vectors import VECTOR, unpack_vector

WeightFragments: TypeAlias = list[list[Expr]]  # by the lane's output, then by chunk
_Format_co = TypeVar("_Format_co", bound=WeightFormat, covariant=True)
_IntegerFormat_co = TypeVar("_IntegerFormat_co", bound=IntegerFormat, covariant=True)

LANE_OUTPUTS = 4

# Selectors for `ptx.permute`, each for the low halves and then for the high ones.
_HALVES_OF_TWO_WORDS = (0x5410, 0x7632)
# These take the bytes 0 and 2, or 1 and 3, of the first word, and put byte 1 of the second above each.
_BYTES_AS_HALVES = (0x5250, 0x5351)
# This one puts the bytes 0 and 2 of a word in its low half, and 1 and 3 in its high half.
_EVEN_BYTES_FIRST = 0x3120

_EACH_HALF = 0x00010001


class TensorCoreDecoder(GpuDecoder[_Format_co]):
    @property
    def slab_words(self) -> int:
        return self.block_words * GROUP // self.format.group_size

    @abstractmethod
    def swizzle(self, vector: Expr) -> Expr:
        """Returns where a slab's vector of that index goes in shared memory, so that lanes meet no bank conflicts."""

    @abstractmethod
    def fragments(self, slab: Array) -> WeightFragments:
        """Decodes this lane's part of a swizzled slab in shared memory."""


class CudaFloatDecoder(GpuFloatDecoder, TensorCoreDecoder[FloatFormat]):
    """A slab is [32 inputs][16 words]. Lane 4 g + t reads the inputs t, t + 4 and so on, and pairs them in turn."""

    def swizzle(self, vector: Expr) -> Expr:
        """Swaps the halves of the inputs 2 and 3 of every four, which would share banks with 0 and 1."""
        return vector ^ ((vector >> 2) & 2)

    def fragments(self, slab: Array) -> WeightFragments:
        k = self._k
        g = k.lane >> 2
        t = k.lane & 3
        input_words = PANEL // 2
        start = k.let(t * input_words + ((2 * g) ^ ((t & 2) * VECTOR)))
        inputs = [unpack_vector(k, slab.load(start + index * input_words, 2)) for index in range(0, GROUP, 4)]
        fragments = []
        for output in range(LANE_OUTPUTS):
            word, half = divmod(output, 2)
            pairs = [(inputs[2 * chunk][word], inputs[2 * chunk + 1][word]) for chunk in range(CHUNKS)]
            weights = [ptx.permute(k, *pair, _HALVES_OF_TWO_WORDS[half])[0] for pair in pairs]
            fragments.append(weights)
        return fragments


class CudaIntegerDecoder(GpuIntegerDecoder[_IntegerFormat_co], TensorCoreDecoder[_IntegerFormat_co]):
    """A slab is one block. Lane 4 g + t reads the input words 2 t and 2 t + 1, which are the inputs 8 t to 8 t + 7."""

    def swizzle(self, vector: Expr) -> Expr:
        """Each plane that lanes of a given t read has its vectors' indices XORed with 2 t. The rest stays in place."""
        planes_per_lane = 2 if self.format.bits == 8 else 1
        swizzled_vectors = 4 * planes_per_lane * PANEL // VECTOR
        twice_t = (vector >> (planes_per_lane + 1)) & 6
        return select(vector < swizzled_vectors, vector ^ twice_t, vector)

    def fragments(self, slab: Array) -> WeightFragments:
        """An offset costs no instruction, since it turns the product with the scale into a fused multiply-add."""
        k = self._k
        integers = self._integers(slab)
        scales = self._parameters(slab, self._scales_start((k.lane & 3) * RUN))
        offsets = self._parameters(slab, self._offsets_start) if self.format.has_offsets else None
        fragments = []
        for output, pairs in enumerate(integers):
            word, half = divmod(output, 2)
            if offsets:
                weights = [ptx.scale_and_offset_halves[half](k, pair, scales[word], offsets[word])[0] for pair in pairs]
            else:
                weights = [ptx.scale_halves[half](k, pair, scales[word])[0] for pair in pairs]
            fragments.append(weights)
        return fragments

    def _parameters(self, slab: Array, row_start: Index) -> list[Expr]:
        """Returns the two words that hold this lane's outputs in a row of scales or of offsets."""
        return unpack_vector(self._k, slab.load(row_start + 2 * (self._k.lane >> 2), 2))

    def _integers(self, slab: Array) -> WeightFragments:
        """Returns the signed integers as float16, which holds them exactly."""
        t = self._k.lane & 3
        if self.format.bits == 4:
            return [self._from_nibbles(word) for word in self._plane(slab, t)]
        if self.format.bits == 8:
            both_words = zip(self._plane(slab, 2 * t), self._plane(slab, 2 * t + 1), strict=True)
            return [self._from_bytes(words) for words in both_words]
        return self._from_split_planes(slab)

    def _plane(self, slab: Array, index: Expr) -> list[Expr]:
        """Returns the words of this lane's outputs in one of the swizzled planes."""
        g = self._k.lane >> 2
        t = self._k.lane & 3
        return unpack_vector(self._k, slab.load(index * PANEL + (g ^ (2 * t)) * VECTOR, VECTOR))

    def _from_split_planes(self, slab: Array) -> WeightFragments:
        """Joins the nibbles of 5-bit and 6-bit codes with their low bits, which gives the bytes of q8."""
        k = self._k
        g = k.lane >> 2
        t = k.lane & 3
        low_width = self.format.bits - 4
        low_plane = NIBBLE_PLANES + ((t * low_width) >> 2)
        low_words = unpack_vector(k, slab.load(low_plane * PANEL + g * VECTOR, VECTOR))
        low_start = k.let((2 * t * low_width) & 7)  # the bit of each byte at which input word 2 t has its field
        low_target = 4 - low_width
        low_mask = ((2**low_width - 1) << low_target) * EACH_BYTE
        nibble_mask = as_int32(0xF0 * EACH_BYTE)
        integers = []
        for nibbles, low_word in zip(self._plane(slab, t), low_words, strict=True):
            low_fields = k.let(low_word >> low_start)
            [even] = ptx.and_or(k, nibbles << 4, nibble_mask, (low_fields << low_target) & low_mask)
            [odd] = ptx.and_or(k, nibbles, nibble_mask, (low_fields << (low_target - low_width)) & low_mask)
            integers.append(self._from_bytes((even, odd)))
        return integers

    def _from_nibbles(self, word: Expr) -> list[Expr]:
        """A high nibble is left where it is, which makes it 16 times too large until the multiply-add."""
        k = self._k
        words = [word, k.let(word >> 8)]
        pairs = []
        for place in (1, 16):
            for each in words:
                [biased] = ptx.and_or(k, each, 0xF * place * _EACH_HALF, as_halves(MAGIC))
                pairs.append(self._multiply_add(biased, 1 / place, -(MAGIC / place + 8)))
        return pairs

    def _from_bytes(self, words: Sequence[Expr]) -> list[Expr]:
        """Takes biased bytes. Integers of fewer bits lie at their top, and the multiply-add moves them down."""
        k = self._k
        factor = 2.0 ** (self.format.decoded_bits - 8)
        magic = as_halves(MAGIC)
        biased = [ptx.permute(k, word, magic, selector)[0] for word in words for selector in _BYTES_AS_HALVES]
        return [self._multiply_add(pair, factor, -(MAGIC + BYTE_BIAS) * factor) for pair in biased]

    def _multiply_add(self, pair: Expr, factor: float, offset: float) -> Expr:
        return ptx.fma_halves(self._k, pair, as_halves(factor), as_halves(offset))[0]


class CudaTableDecoder(GpuTableDecoder, CudaIntegerDecoder[TableFormat]):
    def __init__(self, k: GpuBuilder, format: TableFormat) -> None:
        if not table_lookup.has_signed_halves(format.table):
            raise no_decoder(format)
        super().__init__(k, format)

    def _from_nibbles(self, word: Expr) -> list[Expr]:
        k = self._k
        table = self.format.table
        if table_lookup.is_small_float(table):
            return table_lookup.small_floats(k, table, word)
        # The even bytes have the codes of the inputs 0, 4, 2 and 6, and the odd ones those of 1, 5, 3 and 7.
        [codes] = ptx.permute(k, word, 0, _EVEN_BYTES_FIRST)
        even = self._from_bytes([table_lookup.biased_levels(k, table, codes)])
        odd = self._from_bytes([table_lookup.biased_levels(k, table, k.let(codes >> 16))])
        return [even[0], odd[0], even[1], odd[1]]


DECODERS: dict[type[WeightFormat], type[TensorCoreDecoder[Any]]] = {
    FloatFormat: CudaFloatDecoder,
    SymmetricFormat: CudaIntegerDecoder,
    HalvesFormat: CudaIntegerDecoder,
    OffsetFormat: CudaIntegerDecoder,
    TableFormat: CudaTableDecoder,
}
