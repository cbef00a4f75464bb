"""The stages of a GEMM's pipeline in shared memory, and the `cp.async` copies that fill them."""

from tvm import tirx

from gorgon.formats.weights import WeightFormat
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.decoders import TensorCoreDecoder
from gorgon.tir_kernels.cuda.tiling import Tiling
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, select
from gorgon.tir_kernels.gpu.block_row import GROUP
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.packing import GROUP_WORDS, TILE
from gorgon.tir_kernels.gpu.vectors import VECTOR


class GemmStages:
    """One warp's view of the stages. For each slice, a stage has weights [panel][group][slab] and then rows.

    A warp fetches its own weights, so a block with one panel needs no barrier but the warp's. `weight` is
    [panel][word], and the memory is at least `least_words` large.
    """

    def __init__(
        self,
        k: CudaBuilder,
        tiling: Tiling,
        decoder: TensorCoreDecoder[WeightFormat],
        weight: Array,
        first_panel: Expr,
        least_words: int,
    ) -> None:
        self._k = k
        self._tiling = tiling
        self.panel_in_block = k.let(k.warp % tiling.panels)
        self.slice = k.let(k.warp // tiling.panels)
        self.panel = k.let(first_panel + self.panel_in_block)
        self._weight = weight.view(self.panel)
        # A panel past the last has no words, and so reads as zeros.
        self._panel_words = k.let(select(self.panel < weight.extent(0), weight.extent(1), 0))
        self._warp_words = tiling.groups * decoder.slab_words  # of weights, in a stage
        self._slice_words = tiling.slice_words(decoder.slab_words)
        stage_words = tiling.slices * self._slice_words
        self.memory = k.shared("int32", max(tiling.stages, ceil_div(least_words, stage_words)), stage_words)

        self._swizzled_offsets = []  # where each of this lane's copies of weights goes
        slab_vectors = decoder.slab_words // VECTOR
        for first in range(0, self._warp_words // VECTOR, WARP):
            slab = k.let((k.lane + first) // slab_vectors)
            vector = k.let((k.lane + first) % slab_vectors)
            offset = k.let((slab * slab_vectors + decoder.swizzle(vector)) * VECTOR)
            self._swizzled_offsets.append(offset)

    @property
    def panel_exists(self) -> Expr:
        return self._panel_words > 0

    def weights(self, stage: Index) -> Array:
        """Returns this warp's slabs, one after the other."""
        return self._part(stage, self.panel_in_block * self._warp_words, self._warp_words)

    def rows(self, stage: Index) -> Array:
        """Returns this slice's packed rows, which lie as [tile][group][word]."""
        tiling = self._tiling
        return self._part(stage, tiling.panels * self._warp_words, tiling.row_tiles * tiling.groups * GROUP_WORDS)

    def fetch_weights(self, step: Expr, stage: Index) -> None:
        k = self._k
        target = self.weights(stage)
        start = k.let((step * self._tiling.slices + self.slice) * self._warp_words + k.lane * VECTOR)
        source = self._weight.view(start, shape=target.shape)
        words_left = k.let(self._panel_words - start)
        vectors = self._warp_words // VECTOR
        for first, offset in zip(range(0, vectors, WARP), self._swizzled_offsets, strict=True):
            with k.when(True if first + WARP <= vectors else k.lane < vectors - first):
                k.copy_vector_async(target.address(offset), source.address(first * VECTOR), words_left > first * VECTOR)

    def fetch_rows(self, tiles: Array, row_count: Expr, inputs: int, step: Expr, stage: Index) -> None:
        """The warps of a slice take the tiles in turn. One copy of a whole warp moves one group of one tile."""
        k = self._k
        tiling = self._tiling
        groups = ceil_div(inputs, GROUP)
        first_group = k.let((step * tiling.slices + self.slice) * tiling.groups)
        source = tiles.view(self.panel_in_block, first_group * GROUP_WORDS + k.lane * VECTOR, shape=tiles.shape)
        first_word = self.panel_in_block * tiling.groups * GROUP_WORDS + k.lane * VECTOR
        target = self.rows(stage).view(first_word, shape=(tiling.row_tiles, tiling.groups, GROUP_WORDS))
        rows_left = k.let(row_count - self.panel_in_block * TILE - (k.lane & (TILE - 1)))
        for tile in range(0, tiling.row_tiles, tiling.panels):
            for group in range(tiling.groups):
                exists = rows_left > tile * TILE
                if groups % tiling.step_groups:
                    exists = tirx.all(exists, first_group + group < groups)
                k.copy_vector_async(target.address(tile, group), source.address(tile, group * GROUP_WORDS), exists)

    def _part(self, stage: Index, start: Index, words: int) -> Array:
        offset = stage * self.memory.extent(1) + self.slice * self._slice_words + start
        return self.memory.view(0, offset, shape=(words,))
