"""The matmul over packed weights, with a tiling for each range of row counts."""

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import CudaBuilder
from gorgon.tir_kernels.cuda.decoders import LANE_OUTPUTS
from gorgon.tir_kernels.cuda.epilogue import Epilogue
from gorgon.tir_kernels.cuda.gemm import LANE_ROWS, BlockGemm
from gorgon.tir_kernels.cuda.tiling import COMPUTE_BOUND_ROWS, choose_tiling
from gorgon.tir_kernels.dsl.expressions import Expr, Index, constant, select
from gorgon.tir_kernels.dsl.vector import splat
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.packing import TILE, declare_packed
from gorgon.tir_kernels.gpu.vectors import pack_vector, unpack_vector
from gorgon.tir_kernels.ops.linear import Matmul

_BLOCK_ROWS = (8, 16, 32, 64, 128)  # of each tiling
_SPLIT_K_ROWS = COMPUTE_BOUND_ROWS  # only this tiling is split: smaller blocks slice the inputs among their own warps
_LEAST_FILL = 0.7  # the share of the SMs that the tallest blocks must occupy, or shorter ones are faster
_SPLIT_K_BLOCKS_PER_SM = 2  # that split-K aims for, since that many fit
_LEAST_STEPS = 4  # of a split, or filling its pipeline would outweigh its work
_REDUCTION_WARPS = 4  # in a block of the launch that adds the splits


def matmul(k: CudaBuilder, op: Matmul) -> None:
    """A weight-only quantised GEMM: result [rows, outputs] = activation(x [rows, inputs] @ weight.T + bias).

    Block (x, y) takes some rows and some panels. With few rows the weights' bandwidth is the limit, so a block takes
    one panel and its warps slice the inputs. With many, the tensor cores are, so its warps share tall tiles of rows.
    In between, too few blocks would fill the GPU: they also split the inputs along z (split-K), and a second launch
    adds their sums in a fixed order. Each bucket of rows runs one of the tilings.
    """
    kernel = _MatmulKernel(k, op)
    for block_rows in sorted({kernel.block_rows(rows) for rows in k.bounds("rows")}):
        kernel.launch_gemm(block_rows)
    kernel.launch_reduction()


class _MatmulKernel:
    def __init__(self, k: CudaBuilder, op: Matmul) -> None:
        self._k = k
        self._op = op
        self._panels = ceil_div(op.out_features, PANEL)
        self._decoder = k.decoder(op.format)
        self._tilings = {
            rows: choose_tiling(k.limits, self._decoder, rows, self._panels, op.in_features) for rows in _BLOCK_ROWS
        }
        self._rows = k.scalar("rows")
        self._x = declare_packed(k, "x", op.in_features)
        self._weight = self._decoder.declare("weight", op.out_features, op.in_features)
        self._biases = k.operand("bias").reshape(self._panels, PANEL) if op.bias else None
        self._result = k.operand("result")

        split_buckets = [rows for rows in k.bounds("rows") if self._split_count(rows) > 1]
        self._has_split_k = bool(split_buckets)
        parts = max((ceil_div(rows, TILE) * self._split_count(rows) for rows in split_buckets), default=0)
        # By tile and then by split, each as the lanes hold it.
        self._partial_sums = k.workspace("partial_sums", "float32", parts, self._panels, LANE_ROWS, WARP, LANE_OUTPUTS)

    def block_rows(self, rows: int) -> int:
        """Returns the tiling for a bucket: the shortest that holds its rows, or else the tallest that fills the GPU."""
        tallest = _BLOCK_ROWS[-1]
        if self._block_count(rows, tallest) < _LEAST_FILL * self._k.limits.multiprocessors:
            tallest = _SPLIT_K_ROWS
        return min(each for each in _BLOCK_ROWS if each >= min(rows, tallest))

    def launch_gemm(self, block_rows: int) -> None:
        k = self._k
        op = self._op
        tiling = self._tilings[block_rows]
        may_split = self._has_split_k and block_rows == _SPLIT_K_ROWS

        def grid(rows: int) -> Grid | None:
            if self.block_rows(rows) != block_rows:
                return None
            splits = self._split_count(rows)
            return Grid(ceil_div(rows, block_rows), ceil_div(self._panels, tiling.panels), splits, split_count=splits)

        with k.launch(["rows"], grid, tiling.threads, starts_early=True):
            first_row = k.let(k.block_x * block_rows)
            first_step, end_step = self._step_range(tiling.steps(op.in_features), may_split)
            if block_rows >= COMPUTE_BOUND_ROWS:  # a bucket may have whole blocks past the last row
                end_step = k.let(select(first_row < self._rows, end_step, first_step))
            gemm = BlockGemm(k, tiling, self._decoder, self._weight, op.in_features, k.block_y * tiling.panels)
            epilogue = Epilogue(k, self._x, self._result, gemm.panel, op.activation, self._biases)
            tiles = self._x.view(first_row >> 3, shape=self._x.shape)
            gemm.run(tiles, k.let(self._rows - first_row), first_step, end_step, starts_early=True)
            for tile, sums in gemm.results():
                tile_start = k.let(first_row + tile * TILE)
                with k.when(k.split_count < 2 if may_split else True):
                    epilogue.store(sums, tile_start, self._rows)
                if may_split:
                    with k.otherwise(), k.when(tile_start < self._rows):
                        part = (tile_start >> 3) * k.split_count + k.block_z
                        for row, values in enumerate(sums):
                            self._partial_sums[part, gemm.panel, row, k.lane] = pack_vector(values)

    def launch_reduction(self) -> None:
        """A warp adds the splits of one tile of one panel, and runs the epilogue."""
        k = self._k

        def grid(rows: int) -> Grid | None:
            splits = self._split_count(rows)
            if splits == 1:
                return None
            return Grid(ceil_div(self._panels, _REDUCTION_WARPS), ceil_div(rows, TILE), split_count=splits)

        with k.launch(["rows"], grid, _REDUCTION_WARPS * WARP):
            panel = k.let(k.block_x * _REDUCTION_WARPS + k.warp)
            tile = k.block_y
            with k.when(panel < self._panels, tile * TILE < self._rows):
                totals = [k.register(splat(0.0, LANE_OUTPUTS)) for _ in range(LANE_ROWS)]
                with k.loop(tile * k.split_count, (tile + 1) * k.split_count) as part:
                    for row, total in enumerate(totals):
                        total.value = total.value + self._partial_sums.load((part, panel, row, k.lane), LANE_OUTPUTS)
                sums = [unpack_vector(k, total.value) for total in totals]
                epilogue = Epilogue(k, self._x, self._result, panel, self._op.activation, self._biases)
                epilogue.store(sums, tile * TILE, self._rows)

    def _step_range(self, steps: int, may_split: bool) -> tuple[Expr, Index]:
        """Returns this block's first step of the main loop, and the step after its last."""
        k = self._k
        if not may_split:
            return constant(0, "int32"), steps
        first_step = k.let(tirx.truncdiv(k.block_z * steps, k.split_count))
        end_step = k.let(tirx.truncdiv((k.block_z + 1) * steps, k.split_count))
        return first_step, end_step

    def _block_count(self, rows: int, block_rows: int) -> int:
        return ceil_div(rows, block_rows) * ceil_div(self._panels, self._tilings[block_rows].panels)

    def _split_count(self, rows: int) -> int:
        if self.block_rows(rows) != _SPLIT_K_ROWS:
            return 1
        wanted = _SPLIT_K_BLOCKS_PER_SM * self._k.limits.multiprocessors // self._block_count(rows, _SPLIT_K_ROWS)
        most = self._tilings[_SPLIT_K_ROWS].steps(self._op.in_features) // _LEAST_STEPS
        return max(min(wanted, most), 1)
