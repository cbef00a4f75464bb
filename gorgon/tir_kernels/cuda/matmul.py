"""Matrix multiplication over packed weights, with a tiling for each range of row counts."""

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder
from gorgon.tir_kernels.cuda.fragments import panel_words
from gorgon.tir_kernels.cuda.layout import TILE
from gorgon.tir_kernels.cuda.packing import packed_rows, tiles_of
from gorgon.tir_kernels.cuda.product import Product, choose_tiling, store_tile
from gorgon.tir_kernels.cuda.scalars import join, split
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.vector import splat
from gorgon.tir_kernels.ops.activations import activated_width
from gorgon.tir_kernels.ops.linear import Matmul

_HEIGHTS = (8, 16, 32, 64, 128)  # of a block, in rows
_SPLIT_HEIGHT = 64
_LEAST_STEPS = 4  # of a block that shares its inputs with others
_FINISHING_WARPS = 4


def matmul(k: GpuBuilder, op: Matmul) -> None:
    format = op.format
    outputs = op.out_features
    inputs = op.in_features
    bias = op.bias
    activation = op.activation
    rows, panels, processors = k.scalar("rows"), ceil_div(outputs, PANEL), k.architecture.processors
    x = tiles_of(packed_rows(k, "x", rows, inputs), inputs)
    weight = k.tensor("weight", "int32", (panels, panel_words(format, inputs)))
    biases = k.tensor("bias", "float32", (panels, PANEL)) if bias else None
    result = k.tensor("result", "float32", ("rows", activated_width(outputs, activation)), output=True)
    tilings = {height: choose_tiling(k.architecture, format, height, panels, inputs) for height in _HEIGHTS}

    def blocks(rows: int, height: int) -> tuple[int, int]:
        return ceil_div(rows, height), ceil_div(panels, tilings[height].panels)

    def height_for(rows: int) -> int:
        across, down = blocks(rows, _HEIGHTS[-1])
        tallest = _HEIGHTS[-1] if across * down >= 0.7 * processors else _SPLIT_HEIGHT
        return min(next((height for height in _HEIGHTS if rows <= height), tallest), tallest)

    def splits(rows: int) -> int:
        """Too few blocks to fill the GPU divide the inputs, and a second launch adds their sums."""
        across, down = blocks(rows, _SPLIT_HEIGHT)
        most = tilings[_SPLIT_HEIGHT].steps(inputs) // _LEAST_STEPS if height_for(rows) == _SPLIT_HEIGHT else 1
        return max(min(2 * processors // (across * down), most), 1)

    lines = max(splits(size) * ceil_div(size, TILE) * (splits(size) > 1) for size in k.bounds("rows"))
    partial = k.workspace("float32", lines, panels, 2, WARP, 4)  # by tile and then by split

    for height, tiling in tilings.items():

        def grid(rows: int) -> tuple[int, ...] | None:
            return (*blocks(rows, height), splits(rows), splits(rows)) if height_for(rows) == height else None  # noqa: B023

        if not any(map(grid, k.bounds("rows"))):
            continue
        with k.launch(grid, tiling.threads, waits=False):
            first, steps = k.let(k.block[0] * height), tiling.steps(inputs)
            span: list[Expr] = [tirx.const(0, "int32"), steps]
            if may_split := lines and height == _SPLIT_HEIGHT:
                span = [k.let(tirx.truncdiv((k.block[2] + end) * steps, k.setting)) for end in (0, 1)]
            if height >= _SPLIT_HEIGHT:
                span[1] = k.let(tirx.Select(first < rows, tirx.const(0, "int32") + span[1], span[0]))
            product = Product(k, tiling, format, inputs, weight, k.block[1] * tiling.panels)
            own_biases = _biases(k, biases, tirx.min(product.panel, panels - 1))
            product.run(x.view(first >> 3, shape=x.shape), k.let(rows - first), span[0], span[1], waits=True)
            for tile, sums in product.results():
                start = k.let(first + tile * TILE)
                with k.when(k.setting < 2 if may_split else True):
                    store_tile(k, sums, x, result, start, rows, product.panel, own_biases, activation)
                if may_split:
                    with k.otherwise(), k.when(start < rows):
                        for row, values in enumerate(sums):
                            partial[(start >> 3) * k.setting + k.block[2], product.panel, row, k.lane, 0] = join(values)

    def finishing(rows: int) -> tuple[int, ...] | None:
        return (ceil_div(panels, _FINISHING_WARPS), ceil_div(rows, TILE), 1, splits(rows)) if splits(rows) > 1 else None

    with k.launch(finishing, _FINISHING_WARPS * WARP):
        panel, tile_index = k.let(k.block[0] * _FINISHING_WARPS + k.warp), k.block[1]
        with k.when(panel < panels, tile_index * TILE < rows):
            totals = [k.register(splat(0.0, 4)) for _ in range(2)]
            with k.loop(tile_index * k.setting, (tile_index + 1) * k.setting) as line:
                for row, total in enumerate(totals):
                    total.value = total.value + partial.load((line, panel, row, k.lane), 4)
            sums = [split(k, total.value, 4) for total in totals]
            store_tile(k, sums, x, result, tile_index * TILE, rows, panel, _biases(k, biases, panel), activation)


def _biases(k: GpuBuilder, biases: Array | None, panel: Expr) -> list[Expr] | None:
    return split(k, biases.load((panel, k.lane & ~3), 4), 4) if biases else None
