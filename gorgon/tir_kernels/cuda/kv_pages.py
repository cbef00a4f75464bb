"""CUDA's codec for each class of K/V format. To a GPU's plain codecs they add the way to the B fragments of `mma`."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from gorgon.formats.kv import FloatKvFormat, Int8KvFormat, KvFormat
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.halves import MAGIC, as_halves
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.gpu.kv_pages import (
    CODE_BIAS,
    KEYS,
    VALUES,
    GpuFloatKvCodec,
    GpuInt8KvCodec,
    GpuKvCodec,
    padded_head_size,
)
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector
from gorgon.tir_kernels.ops.attention import CacheShape

if TYPE_CHECKING:
    from gorgon.tir_kernels.cuda.builder import CudaBuilder

# Takes a first cell and a first element, of 16 cells by 16 elements. It returns this lane's two registers of one B
# fragment and then those of another.
FragmentReader: TypeAlias = Callable[[int, int], list[Expr]]

_BYTE_PAIRS = (0x5150, 0x5352)  # selectors of `ptx.permute`, which put bytes 0 and 1, or 2 and 3, below 1024's top byte


class TensorCoreKvCodec(GpuKvCodec):
    """A step's cells are copied to a stage in shared memory, and `mma` reads them there as float16.

    Stages, their sources and their float16 are all [keys, values][cell][word].
    """

    _k: "CudaBuilder"

    @property
    def half_line_words(self) -> int:
        """A vector of padding after a cell's float16 puts consecutive cells in different banks."""
        return padded_head_size(self.cache) // 2 + VECTOR

    @property
    @abstractmethod
    def stage_line_words(self) -> int: ...

    @abstractmethod
    def fetch(self, stage: Array, source: Array) -> None:
        """The block starts to fill a stage."""

    @abstractmethod
    def halves(self, stage: Array) -> Array:
        """The block turns a filled stage into float16, once it has finished with the last one's."""

    def key_reader(self, keys: Array) -> FragmentReader:
        """Returns the reader for Q @ K.T. Each of its fragments is [16 elements x 8 cells]."""
        k = self._k
        lane_keys = keys.view((k.lane & 7) + (k.lane >> 4) * 8, (k.lane & 8) >> 1, shape=keys.shape)
        return lambda cell, element: ptx.load_matrices(k, lane_keys.address(cell, element // 2))

    def value_reader(self, values: Array) -> FragmentReader:
        """Returns the reader for P @ V. Each of its fragments is [16 cells x 8 elements]."""
        k = self._k
        lane_values = values.view(k.lane & 15, (k.lane >> 4) * 4, shape=values.shape)
        return lambda cell, element: ptx.load_transposed(k, lane_values.address(cell, element // 2))


class CudaFloatKvCodec(GpuFloatKvCodec, TensorCoreKvCodec):
    """Cells are float16 already."""

    @property
    def stage_line_words(self) -> int:
        return self.half_line_words

    def fetch(self, stage: Array, source: Array) -> None:
        k = self._k
        cells = stage.extent(1)
        cell_vectors = self.cell_words // VECTOR
        vectors = cells * cell_vectors
        for first in range(0, vectors, k.thread_count):
            cell = k.let((k.thread + first) // cell_vectors)
            word = k.let((k.thread + first) % cell_vectors * VECTOR)
            with k.when(True if first + k.thread_count <= vectors else cell < cells):
                for side in (KEYS, VALUES):
                    k.copy_vector_async(stage.address(side, cell, word), source.address(side, cell, word))

    def halves(self, stage: Array) -> Array:
        return stage


class CudaInt8KvCodec(GpuInt8KvCodec, TensorCoreKvCodec):
    """The block decodes a stage once for all its warps, some of which would be idle in decoding."""

    @property
    def stage_line_words(self) -> int:
        """The number is odd, so threads that each read a cell meet no bank conflicts."""
        return self.cell_words

    def fetch(self, stage: Array, source: Array) -> None:
        k = self._k
        words = stage.extent(1) * self.cell_words
        turn = k.thread_count * VECTOR
        for first in range(0, words, turn):
            word = k.let(k.thread * VECTOR + first)
            with k.when(True if first + turn <= words else word < words):
                for side in (KEYS, VALUES):
                    k.copy_vector_async(stage.address(side, 0, word), source.address(side, 0, word))

    def halves(self, stage: Array) -> Array:
        k = self._k
        cells = stage.extent(1)
        decoded = k.shared("int32", 2, cells, self.half_line_words)
        lines = 2 * cells
        thread_words = self.code_words * lines // k.thread_count  # a whole cell's, or a part of them
        line = k.let(k.thread % lines)
        first = k.let(k.thread // lines * thread_words)
        cell = stage.reshape(lines, self.cell_words).view(line)
        target = decoded.reshape(lines, self.half_line_words).view(line)
        scale = k.let(cell[self.code_words])
        words = [k.let(cell[first + index]) for index in range(thread_words)]
        pairs = [pair for word in words for pair in self._decode(word, scale)]
        for start in range(0, len(pairs), VECTOR):
            target[2 * first + start] = pack_vector(pairs[start : start + VECTOR])
        k.barrier()
        return decoded

    def _decode(self, word: Expr, scale: Expr) -> list[Expr]:
        k = self._k
        biased = [ptx.permute(k, word, as_halves(MAGIC), selector)[0] for selector in _BYTE_PAIRS]
        codes = [ptx.fma_halves(k, pair, as_halves(1), as_halves(-(MAGIC + CODE_BIAS)))[0] for pair in biased]
        return [ptx.scale_halves[0](k, pair, scale)[0] for pair in codes]


CODECS: dict[type[KvFormat], Callable[["CudaBuilder", CacheShape, Any], TensorCoreKvCodec]] = {
    FloatKvFormat: CudaFloatKvCodec,
    Int8KvFormat: CudaInt8KvCodec,
}
