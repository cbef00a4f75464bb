"""The stages of a GEMM's pipeline in shared memory, and the `cp.async` copies that fill them."""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.weights import WeightFormat
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.decoders import TensorCoreDecoder
from gorgon.tir_kernels.cuda.tiling import COMPUTE_BOUND_ROWS, Tiling
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, Index
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.packing import GROUP_WORDS, TILE, row_scale
from gorgon.tir_kernels.gpu.vectors import VECTOR


@dataclass(frozen=True)
class BlockRows:
    """The rows that a block multiplies: those of `tiles` [tile][word] from `first`, which starts a tile, to `end`."""

    tiles: Array
    first: Expr
    end: Expr

    def scale(self, row: Expr) -> Expr:
        """Returns the scale of a row that is counted from `first`. It is safe to ask for one past the end."""
        return row_scale(self.tiles, tirx.max(tirx.min(self.first + row, self.end - 1), 0))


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
        self.panel_exists = self.panel < weight.extent(0)
        self._panel_words = weight.extent(1)
        self._segment_start = k.let(self.slice * tiling.segments.groups)  # in groups
        last_panel = weight.extent(0) - 1  # which a warp without a panel reads too
        self._weight = weight.view(tirx.min(self.panel, last_panel), k.lane * VECTOR, shape=(self._panel_words,))
        self._is_padded = tiling.segments.count * tiling.segments.groups * tiling.slab_words > self._panel_words
        self._warp_words = tiling.groups * tiling.slab_words  # of weights, in a stage
        self._stage_words = tiling.slices * tiling.slice_words
        self.memory = k.shared("int32", max(tiling.stages * self._stage_words, least_words))

        self._swizzled_offsets = []  # where each of this lane's copies of weights goes
        slab_vectors = tiling.slab_words // VECTOR
        for first in range(0, self._warp_words // VECTOR, WARP):
            slab = k.let((k.lane + first) // slab_vectors)
            vector = k.let((k.lane + first) % slab_vectors)
            offset = k.let((slab * slab_vectors + decoder.swizzle(vector)) * VECTOR)
            self._swizzled_offsets.append(offset)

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
        start = k.let(self._first_group(step) * self._tiling.slab_words)
        source = self._weight.view(start, shape=target.shape)
        words_left = k.let(self._panel_words - start - k.lane * VECTOR)
        vectors = self._warp_words // VECTOR
        once = self._tiling.rows < COMPUTE_BOUND_ROWS
        for first, offset in zip(range(0, vectors, WARP), self._swizzled_offsets, strict=True):
            exists = words_left > first * VECTOR if self._is_padded else True
            with k.when(True if first + WARP <= vectors else k.lane < vectors - first):
                k.copy_vector_async(target.address(offset), source.address(first * VECTOR), exists, once)

    def row_fetcher(self, rows: BlockRows) -> Callable[[Expr, Index], None]:
        """Returns the code that fetches the rows of a step into a stage.

        One copy of a whole warp moves one group of one tile. A slice's warps divide the tiles, and then the groups.
        """
        k = self._k
        tiling = self._tiling
        warps = 1 << (tiling.panels.bit_length() - 1)
        tile_stride = min(tiling.row_tiles, warps)
        group_stride = min(tiling.groups, warps // tile_stride)
        own_tile = k.let(self.panel_in_block % tile_stride)
        own_group = k.let(self.panel_in_block // tile_stride)
        takes_part = True if tile_stride * group_stride == tiling.panels else own_group < group_stride
        lane_word = own_group * GROUP_WORDS + k.lane * VECTOR
        tiles = rows.tiles.view((rows.first >> 3) + own_tile, lane_word, shape=rows.tiles.shape)
        rows_left = k.let(rows.end - rows.first - own_tile * TILE - (k.lane & (TILE - 1)))

        def fetch(step: Expr, stage: Index) -> None:
            first_group = k.let(self._first_group(step))
            source = tiles.view(0, first_group * GROUP_WORDS, shape=tiles.shape)
            first_word = own_tile * tiling.groups * GROUP_WORDS + lane_word
            target = self.rows(stage).view(first_word, shape=(tiling.row_tiles, tiling.groups, GROUP_WORDS))
            for tile in range(0, tiling.row_tiles, tile_stride):
                with k.when(takes_part, rows_left > tile * TILE):  # what stands in for other rows reaches no result
                    for group in range(0, tiling.groups, group_stride):
                        exists = self._has_group(first_group + own_group + group)
                        k.copy_vector_async(
                            target.address(tile, group), source.address(tile, group * GROUP_WORDS), exists
                        )

        return fetch

    def _first_group(self, step: Expr) -> Expr:
        return self._segment_start + step * self._tiling.groups

    def _has_group(self, group: Expr) -> Condition:
        return group < ceil_div(self._panel_words, self._tiling.slab_words) if self._is_padded else True

    def _part(self, stage: Index, start: Index, words: int) -> Array:
        offset = stage * self._stage_words + self.slice * self._tiling.slice_words + start
        return self.memory.view(offset, shape=(words,))
