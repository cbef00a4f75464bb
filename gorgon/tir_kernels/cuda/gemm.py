"""One block's share of a GEMM on tensor cores: a few panels of weights times a few tiles of packed rows.

The weights are the A operand and the rows the B operand, since B has only eight columns: a tile of eight rows then
costs what one row does. Weights are dequantised to float16 in registers, on their way from shared memory to `mma`.
The main loop is a multistage `cp.async` pipeline.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import TypeAlias

from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.decoders import LANE_OUTPUTS, TensorCoreDecoder, WeightFragments
from gorgon.tir_kernels.cuda.gemm_stages import BlockRows, GemmStages
from gorgon.tir_kernels.cuda.tiling import COMPUTE_BOUND_ROWS, Tiling
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, constant, equal, select
from gorgon.tir_kernels.dsl.vector import splat
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.packing import CHUNK_WORDS, GROUP_WORDS, TILE
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector, unpack_vector

# What lane 4 g + t has of a tile: for the rows 2 t and 2 t + 1, the outputs 4 g to 4 g + 3.
TileSums: TypeAlias = list[list[Expr]]

LANE_ROWS = 2

# A slab of 32 outputs by 32 inputs takes two by two instructions of 16 by 16.
_OUTPUT_HALVES = (0, 1)
_INPUT_HALVES = (0, 1)

# A descriptor of wgmma counts in vectors. Its low word has the address, and above it the distance between chunks.
_DESCRIPTOR_ADDRESS_MASK = 0x3FFF
_CHUNK_VECTORS = CHUNK_WORDS // VECTOR


class BlockGemm:
    """Each warp sums some segments of the inputs for one panel. `weight` is [panel][word]."""

    def __init__(
        self, k: CudaBuilder, tiling: Tiling, decoder: TensorCoreDecoder[WeightFormat], weight: Array, first_panel: Expr
    ) -> None:
        self._k = k
        self._tiling = tiling
        self._decoder = decoder
        # The slices' sums meet in the memory of the stages, once that is free.
        reduction_words = (tiling.slices - 1) * tiling.panels * tiling.rows * PANEL
        self._stages = GemmStages(k, tiling, decoder, weight, first_panel, max(reduction_words, tiling.least_words))
        self.panel = self._stages.panel
        self._sums: list[list[list[Register]]] = []  # by half of the outputs and by tile, as `mma` holds them
        for _ in _OUTPUT_HALVES:
            sums = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(tiling.row_tiles)]
            self._sums.append(sums)
        self._totals = _Totals(k, tiling) if tiling.keeps_totals else None

    def run(self, rows: BlockRows, first_segment: Index = 0, segments: Index | None = None) -> None:
        """Multiplies by the rows, over all the segments unless told otherwise.

        The launch must start early, since the first weights are fetched before the rows exist.
        """
        k = self._k
        tiling = self._tiling
        stages = self._stages
        segments = tiling.segments.count // tiling.slices if segments is None else segments
        first_step = k.let(constant(first_segment * tiling.segment_steps, "int32"))
        end_step = k.let(first_step + segments * tiling.segment_steps)
        ahead = tiling.stages - (2 if tiling.wgmma else 1)  # a wgmma reads its stage until the one after next starts
        for stage in range(ahead):
            with k.when(first_step + stage < end_step):
                stages.fetch_weights(first_step + stage, stage)
        fetch_rows = stages.row_fetcher(rows)
        k.await_inputs()
        for stage in range(ahead):
            with k.when(first_step + stage < end_step):
                fetch_rows(first_step + stage, stage)
            k.commit_copies()
        self._scales = self._scale_reader(rows)

        read_stage = k.register(0)
        write_stage = k.register(ahead)

        def take_step(step: Expr) -> None:
            k.await_copies(pending=ahead - 1)
            if tiling.wgmma:
                ptx.show_to_wgmma(k)
            if tiling.panels > 1:
                k.barrier()
            else:
                k.warp_barrier()
            with k.when(step + ahead < end_step):
                stages.fetch_weights(step + ahead, write_stage.value)
                fetch_rows(step + ahead, write_stage.value)
            k.commit_copies()
            self._multiply(read_stage.value)
            for cursor in (read_stage, write_stage):
                cursor.value = select(cursor.value < tiling.stages - 1, cursor.value + 1, 0)

        # A wgmma reads one group's registers while the next group is decoded, so the loop's body needs two sets.
        unrolled = 2 if tiling.wgmma and tiling.groups == 1 else 1
        with k.loop(first_step, end_step, tiling.segment_steps) as segment_start:
            with k.loop(segment_start, segment_start + tiling.segment_steps, unrolled) as step:
                for offset in range(unrolled):
                    take_step(step + offset)
            self._end_segment()

    def scales(self, tile: int) -> list[Expr]:
        """Returns the scales of this lane's two rows of a tile, after `run`."""
        return self._scales(tile)

    def results(self) -> Iterator[tuple[int, TileSums]]:
        """Adds up the slices, and yields each tile's index and sums in the warps of the first slice."""
        k = self._k
        tiling = self._tiling
        stages = self._stages
        if tiling.slices > 1:
            shape = (tiling.slices - 1, tiling.panels, tiling.row_tiles, LANE_ROWS, WARP, LANE_OUTPUTS)
            slice_sums = k.alias(stages.memory, "float32", shape)
            k.barrier()
            with k.when(stages.slice > 0):
                for tile in range(tiling.row_tiles):
                    for row in range(LANE_ROWS):
                        slice_sums[stages.slice - 1, stages.panel_in_block, tile, row, k.lane] = self._row(tile, row)
            k.barrier()
        own = self._totals.read if self._totals else self._row
        with k.when(equal(stages.slice, 0), stages.panel_exists):
            for tile in range(tiling.row_tiles):
                totals = [k.let(own(tile, row)) for row in range(LANE_ROWS)]
                for other in range(tiling.slices - 1):
                    for row in range(LANE_ROWS):
                        addend = slice_sums.load((other, stages.panel_in_block, tile, row, k.lane), LANE_OUTPUTS)
                        totals[row] = k.let(totals[row] + addend)
                yield tile, [unpack_vector(k, total) for total in totals]

    def _scale_reader(self, rows: BlockRows) -> Callable[[int], list[Expr]]:
        """With few rows the scales are loaded now, so that the epilogue need not wait. Many would take registers."""

        def read(tile: int) -> list[Expr]:
            return lane_scales(self._k, rows, tile * TILE)

        if self._tiling.rows >= COMPUTE_BOUND_ROWS:
            return read
        return [read(tile) for tile in range(self._tiling.row_tiles)].__getitem__

    def _end_segment(self) -> None:
        k = self._k
        registers = [register for half in _OUTPUT_HALVES for register in self._registers(half)]
        if self._tiling.wgmma:
            ptx.await_wgmma[0](k)
            for register in registers:
                ptx.fence_sum(k, register)
        if self._totals:
            for tile in range(self._tiling.row_tiles):
                for row in range(LANE_ROWS):
                    self._totals.add(tile, row, self._row(tile, row))
            for register in registers:
                register.value = 0.0
                if self._tiling.wgmma:
                    ptx.fence_sum(k, register)

    def _row(self, tile: int, row: int) -> Expr:
        """Returns the vector of this lane's four outputs for one of its two rows."""
        outputs = [self._sums[half][tile][LANE_ROWS * output + row] for half in _OUTPUT_HALVES for output in (0, 1)]
        return pack_vector([register.value for register in outputs])

    def _registers(self, output_half: int) -> list[Register]:
        return [register for tile in self._sums[output_half] for register in tile]

    def _multiply(self, stage: Expr) -> None:
        slab_words = self._tiling.slab_words
        weights = self._stages.weights(stage)
        rows = self._stages.rows(stage)
        for group in range(self._tiling.groups):
            fragments = self._decoder.fragments(weights.view(group * slab_words, shape=(slab_words,)))
            if self._tiling.wgmma:
                self._multiply_by_wgmma(fragments, rows, group)
            else:
                self._multiply_by_mma(fragments, rows, group)

    def _multiply_by_mma(self, fragments: WeightFragments, rows: Array, group: int) -> None:
        k = self._k
        for tile in range(self._tiling.row_tiles):
            start = (tile * self._tiling.groups + group) * GROUP_WORDS
            chunks = ptx.load_matrices(k, rows.address(start + k.lane * VECTOR))
            for input_half in _INPUT_HALVES:
                b_operand = chunks[2 * input_half : 2 * input_half + 2]
                for output_half in _OUTPUT_HALVES:
                    a_operand = _a_operand(fragments, output_half, input_half)
                    ptx.mma(k, *self._sums[output_half][tile], *a_operand, *b_operand)

    def _multiply_by_wgmma(self, fragments: WeightFragments, rows: Array, group: int) -> None:
        """One instruction takes all the tiles straight from shared memory, and runs while the next slab is decoded."""
        k = self._k
        tiling = self._tiling
        address = tirx.call_extern("uint32", "__cvta_generic_to_shared", rows.address(group * GROUP_WORDS))
        first_vector = k.let(cast(address, "int32") >> 4)
        low_words = []
        for input_half in _INPUT_HALVES:
            start = (first_vector + 2 * input_half * _CHUNK_VECTORS) & _DESCRIPTOR_ADDRESS_MASK
            low_word = k.let(start | (_CHUNK_VECTORS << 16))
            low_words.append(low_word)
        high_word = tiling.groups * GROUP_WORDS // VECTOR  # the distance between tiles

        for output in fragments:
            for pair in output:
                ptx.fence_operand(k, pair)
        ptx.begin_wgmma(k)
        for input_half in _INPUT_HALVES:
            for output_half in _OUTPUT_HALVES:
                a_operand = _a_operand(fragments, output_half, input_half)
                ptx.wgmma[tiling.rows](k, *self._registers(output_half), *a_operand, low_words[input_half], high_word)
        ptx.commit_wgmma(k)
        ptx.await_wgmma[1](k)


class _Totals:
    """A lane's sums over the segments so far. The first tiles' lie in shared memory if registers are too few."""

    def __init__(self, k: CudaBuilder, tiling: Tiling) -> None:
        shared_tiles = tiling.shared_total_tiles
        shared = k.shared("float32", shared_tiles, LANE_ROWS, tiling.threads, LANE_OUTPUTS) if shared_tiles else None
        zeros = splat(0.0, LANE_OUTPUTS)
        self._places: dict[tuple[int, int], Array | Register] = {}
        for tile, row in itertools.product(range(tiling.row_tiles), range(LANE_ROWS)):
            if shared and tile < shared_tiles:
                shared[tile, row, k.thread] = zeros
                self._places[tile, row] = shared.view(tile, row, k.thread)
            else:
                self._places[tile, row] = k.register(zeros)

    def read(self, tile: int, row: int) -> Expr:
        place = self._places[tile, row]
        return place.value if isinstance(place, Register) else place.load(0, LANE_OUTPUTS)

    def add(self, tile: int, row: int, sums: Expr) -> None:
        place = self._places[tile, row]
        if isinstance(place, Register):
            place.value = place.value + sums
        else:
            place[0] = place.load(0, LANE_OUTPUTS) + sums


def lane_scales(k: CudaBuilder, rows: BlockRows, first_row: Index) -> list[Expr]:
    """Returns the scales of this lane's two rows of the tile that starts at `first_row`."""
    return [k.let(rows.scale((k.lane & 3) * LANE_ROWS + first_row + index)) for index in range(LANE_ROWS)]


def _a_operand(fragments: WeightFragments, output_half: int, input_half: int) -> list[Expr]:
    """Returns the four registers of A for two of the lane's outputs and two of the group's chunks."""
    return [fragments[2 * output_half + output][2 * input_half + chunk] for chunk in (0, 1) for output in (0, 1)]
