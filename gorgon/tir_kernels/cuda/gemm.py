"""One block's share of a GEMM on tensor cores: a few panels of weights times a few tiles of packed rows.

The weights are the A operand and the rows the B operand, since B has only eight columns: a tile of eight rows then
costs what one row does. Weights are dequantised to float16 in registers, on their way from shared memory to `mma`.
The main loop is a multistage `cp.async` pipeline.
"""

from collections.abc import Iterator
from typing import TypeAlias

from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.decoders import LANE_OUTPUTS, TensorCoreDecoder, WeightFragments
from gorgon.tir_kernels.cuda.gemm_stages import GemmStages
from gorgon.tir_kernels.cuda.tiling import Tiling
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, Index, cast, equal, select
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.packing import CHUNK_WORDS, GROUP_WORDS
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
    """Each warp sums one slice of the inputs for one panel. `weight` is [panel][word], and has `inputs` inputs."""

    def __init__(
        self,
        k: CudaBuilder,
        tiling: Tiling,
        decoder: TensorCoreDecoder[WeightFormat],
        weight: Array,
        inputs: int,
        first_panel: Expr,
    ) -> None:
        self._k = k
        self._tiling = tiling
        self._decoder = decoder
        self._inputs = inputs
        # The slices' sums meet in the memory of the stages, once that is free.
        reduction_words = (tiling.slices - 1) * tiling.panels * tiling.rows * PANEL
        self._stages = GemmStages(k, tiling, decoder, weight, first_panel, reduction_words)
        self.panel = self._stages.panel
        self._sums: list[list[list[Register]]] = []  # by half of the outputs and by tile, as `mma` holds them
        for _ in _OUTPUT_HALVES:
            sums = [[k.register(0.0, "float32") for _ in range(4)] for _ in range(tiling.row_tiles)]
            self._sums.append(sums)

    def run(self, tiles: Array, row_count: Expr, first_step: Expr, end_step: Index, starts_early: bool) -> None:
        """Multiplies by `row_count` rows of `tiles`. If it `starts_early`, the weights come before the rows exist."""
        k = self._k
        tiling = self._tiling
        stages = self._stages
        ahead = tiling.stages - (2 if tiling.wgmma else 1)  # a wgmma reads its stage until the one after next starts
        for stage in range(ahead):
            with k.when(first_step + stage < end_step):
                stages.fetch_weights(first_step + stage, stage)
        if starts_early:
            k.await_inputs()
        for stage in range(ahead):
            with k.when(first_step + stage < end_step):
                stages.fetch_rows(tiles, row_count, self._inputs, first_step + stage, stage)
            k.commit_copies()

        read_stage = k.register(0)
        write_stage = k.register(ahead)
        with k.loop(first_step, end_step) as step:
            k.await_copies(pending=ahead - 1)
            if tiling.wgmma:
                ptx.show_to_wgmma(k)
            if tiling.panels > 1:
                k.barrier()
            else:
                k.warp_barrier()
            with k.when(step + ahead < end_step):
                stages.fetch_weights(step + ahead, write_stage.value)
                stages.fetch_rows(tiles, row_count, self._inputs, step + ahead, write_stage.value)
            k.commit_copies()
            self._multiply(read_stage.value)
            for cursor in (read_stage, write_stage):
                cursor.value = select(cursor.value < tiling.stages - 1, cursor.value + 1, 0)

        if tiling.wgmma:
            ptx.await_wgmma[0](k)
            for half in _OUTPUT_HALVES:
                for register in self._registers(half):
                    ptx.fence_sum(k, register)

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
        with k.when(equal(stages.slice, 0), stages.panel_exists):
            for tile in range(tiling.row_tiles):
                totals = [k.let(self._row(tile, row)) for row in range(LANE_ROWS)]
                for other in range(tiling.slices - 1):
                    for row in range(LANE_ROWS):
                        addend = slice_sums.load((other, stages.panel_in_block, tile, row, k.lane), LANE_OUTPUTS)
                        totals[row] = k.let(totals[row] + addend)
                yield tile, [unpack_vector(k, total) for total in totals]

    def _row(self, tile: int, row: int) -> Expr:
        """Returns the vector of this lane's four outputs for one of its two rows."""
        outputs = [self._sums[half][tile][LANE_ROWS * output + row] for half in _OUTPUT_HALVES for output in (0, 1)]
        return pack_vector([register.value for register in outputs])

    def _registers(self, output_half: int) -> list[Register]:
        return [register for tile in self._sums[output_half] for register in tile]

    def _multiply(self, stage: Expr) -> None:
        slab_words = self._decoder.slab_words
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


def _a_operand(fragments: WeightFragments, output_half: int, input_half: int) -> list[Expr]:
    """Returns the four registers of A for two of the lane's outputs and two of the group's chunks."""
    return [fragments[2 * output_half + output][2 * input_half + chunk] for chunk in (0, 1) for output in (0, 1)]
