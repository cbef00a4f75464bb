"""The matmul over packed weights, with a tiling for each range of row counts."""

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.decoders import LANE_OUTPUTS
from gorgon.tir_kernels.cuda.epilogue import Epilogue
from gorgon.tir_kernels.cuda.gemm import LANE_ROWS, BlockGemm, lane_scales
from gorgon.tir_kernels.cuda.gemm_stages import BlockRows
from gorgon.tir_kernels.cuda.tiling import COMPUTE_BOUND_ROWS, Tiling, Tilings
from gorgon.tir_kernels.dsl.expressions import Expr, Index, select
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.gpu.packing import TILE, declare_packed
from gorgon.tir_kernels.gpu.vectors import pack_vector, unpack_vector
from gorgon.tir_kernels.ops.linear import Matmul

_BLOCK_ROWS = (8, 16, 32, 64, 128)  # of each tiling
_LEAST_FILL = 0.7  # the share of the multiprocessors that tall blocks must occupy, or smaller ones are faster
# Each sliced block reads all of the rows. Beyond so many of their values, a second launch costs less than that.
_MOST_SLICED_VALUES = 128 * 1024
_REDUCTION_WARPS = 4  # in a block of the launch that adds the splits


def matmul(k: CudaBuilder, op: Matmul) -> None:
    """A weight-only quantised GEMM: result [rows, outputs] = activation(x [rows, inputs] @ weight.T + bias).

    Block (x, y) takes some rows and some panels. With few rows the weights' bandwidth is the limit, so a block takes
    few panels and its warps slice the inputs. With many, the tensor cores are, so its warps share tall tiles of rows.
    In between, each segment of the inputs has its own block along z (split-K), and a second launch adds their sums.
    Each bucket of rows runs one of the tilings, and all give the same bits.
    """
    kernel = _MatmulKernel(k, op)
    for tiling in dict.fromkeys(kernel.tiling(rows) for rows in k.bounds("rows")):
        kernel.launch_gemm(tiling)
    kernel.launch_reduction()


class _MatmulKernel:
    def __init__(self, k: CudaBuilder, op: Matmul) -> None:
        self._k = k
        self._op = op
        self._decoder = k.decoder(op.format)
        self._tilings = Tilings(k.limits, self._decoder.slab_words, op.out_features, op.in_features)
        self._panels = self._tilings.panels
        self._segments = self._tilings.segments.count
        self._rows = k.scalar("rows")
        self._x = declare_packed(k, "x", op.in_features)
        self._weight = self._decoder.declare("weight", op.out_features, op.in_features)
        self._biases = k.operand("bias").reshape(self._panels, PANEL) if op.bias else None
        self._result = k.operand("result")

        tiles = max((ceil_div(rows, TILE) for rows in k.bounds("rows") if self._is_split(rows)), default=0)
        shape = (tiles, self._segments, self._panels, LANE_ROWS, WARP, LANE_OUTPUTS)  # as the lanes hold them
        self._partial_sums = k.workspace("partial_sums", "float32", *shape)

    def tiling(self, rows: int) -> Tiling:
        """Returns the tiling for a bucket: the shortest that holds its rows, or else the tallest that fills the GPU."""
        if self._k.capacity.only_many_rows:
            rows = max(rows, _BLOCK_ROWS[-1])
        block_rows = next((each for each in _BLOCK_ROWS if each >= rows), _BLOCK_ROWS[-1])
        if block_rows >= COMPUTE_BOUND_ROWS:
            tallest = self._tilings.tall(block_rows)
            serves = tallest.is_pipelined and self._fills_gpu(tallest, rows)
            return tallest if serves else self._tilings.tall(COMPUTE_BOUND_ROWS)
        if rows > TILE and rows * self._op.in_features > _MOST_SLICED_VALUES:
            return self._tilings.split(block_rows)
        return self._tilings.sliced(block_rows)

    def launch_gemm(self, tiling: Tiling) -> None:
        k = self._k
        buckets = [rows for rows in k.bounds("rows") if self.tiling(rows) == tiling]
        may_split = any(map(self._is_split, buckets))

        def grid(rows: int) -> Grid | None:
            if rows not in buckets:
                return None
            splits = self._segments if self._is_split(rows) else 1
            return Grid(ceil_div(rows, tiling.rows), ceil_div(self._panels, tiling.panels), splits, split_count=splits)

        with k.launch(["rows"], grid, tiling.threads, starts_early=True, resident_blocks=tiling.resident_blocks):
            first_row = k.let(k.block_x * tiling.rows)
            is_split = k.split_count > 1 if may_split else False
            segments: Index = 1
            if tiling.rows >= COMPUTE_BOUND_ROWS:  # a bucket may have whole blocks past the last row
                segments = k.let(select(first_row < self._rows, select(is_split, 1, self._segments), 0))
            gemm = BlockGemm(k, tiling, self._decoder, self._weight, k.block_y * tiling.panels)
            epilogue = self._epilogue(gemm.panel)
            gemm.run(self._rows_from(first_row), first_segment=k.block_z, segments=segments)
            for tile, sums in gemm.results():
                tile_start = k.let(first_row + tile * TILE)
                with k.when(k.split_count < 2 if may_split else True):
                    epilogue.store(sums, gemm.scales(tile), tile_start, self._rows)
                if may_split:
                    with k.otherwise(), k.when(tile_start < self._rows):
                        for row, values in enumerate(sums):
                            self._partial_sums[tile_start >> 3, k.block_z, gemm.panel, row, k.lane] = pack_vector(
                                values
                            )

    def launch_reduction(self) -> None:
        """A warp adds the segments of one tile of one panel, and runs the epilogue."""
        k = self._k

        def grid(rows: int) -> Grid | None:
            blocks = Grid(ceil_div(self._panels, _REDUCTION_WARPS), ceil_div(rows, TILE))
            return blocks if self._is_split(rows) else None

        with k.launch(["rows"], grid, _REDUCTION_WARPS * WARP, brief=True):
            panel = k.let(k.block_x * _REDUCTION_WARPS + k.warp)
            first_row = k.let(k.block_y * TILE)
            with k.when(panel < self._panels, first_row < self._rows):
                epilogue = self._epilogue(panel)
                scales = lane_scales(k, self._rows_from(first_row), 0)
                parts = self._partial_sums.view(k.block_y)
                sums = []
                for row in range(LANE_ROWS):
                    loads = [parts.load((part, panel, row, k.lane), LANE_OUTPUTS) for part in range(self._segments)]
                    sums.append(unpack_vector(k, sum_in_order([k.let(each) for each in loads])))
                epilogue.store(sums, scales, first_row, self._rows)

    def _rows_from(self, first_row: Expr) -> BlockRows:
        return BlockRows(self._x, first_row, self._rows)

    def _epilogue(self, panel: Expr) -> Epilogue:
        return Epilogue(self._k, self._result, panel, self._op.activation, self._biases)

    def _fills_gpu(self, tiling: Tiling, rows: int) -> bool:
        blocks = ceil_div(rows, tiling.rows) * ceil_div(self._panels, tiling.panels)
        return blocks >= _LEAST_FILL * self._k.limits.multiprocessors

    def _is_split(self, rows: int) -> bool:
        tiling = self.tiling(rows)
        if tiling.slices == self._segments:
            return False
        return tiling.rows < COMPUTE_BOUND_ROWS or not self._fills_gpu(tiling, rows)
