"""Matrix multiplication over packed weights, for any number of rows.

A task streams one panel of weights from memory. Each block of it is decoded into registers once and then meets every
row, so one row, a tree's rows and a prefill chunk share one loop, and a row's sums never depend on its neighbours.
"""

from collections.abc import Callable
from typing import TypeAlias

from tvm import tirx

from gorgon.formats.weights.layout import PANEL, RECORD_SCALE, RECORD_VALUES, WeightFormat
from gorgon.tir_kernels.cpu.epilogue import Activation, result_width, store_panel
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.packing import packed_rows
from gorgon.tir_kernels.cpu.unpacking import weight_word
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel, cast, constant
from gorgon.tir_kernels.dsl.vector import bits, ceil_div, fma, prefetch, splat

RowUpdate: TypeAlias = Callable[[list[Expr]], None]

ROW_TILE = 128  # rows whose sums fit the first-level cache
CACHE_LINE = 64


def matmul(
    isa: Isa, format: WeightFormat, outputs: int, inputs: int, bias: bool = False, activation: Activation | None = None
) -> Kernel:
    """result = activation(x @ weight.T + bias), where x comes from `packing.pack`."""
    panels, _, _ = shape = format.shape(outputs, inputs)
    width = result_width(outputs, activation)
    k = Builder("_".join(["matmul", format.name, f"{outputs}x{inputs}", *["bias"] * bias, *filter(None, [activation])]))
    rows = k.scalar("rows")
    x = packed_rows(k, "x", rows, inputs, format.quantized)
    weight = k.tensor("weight", format.dtype, shape)
    biases = k.tensor("bias", "float32", (panels, PANEL)) if bias else None
    result = k.tensor("result", "float32", (rows, width), output=True)

    with k.parallel(ceil_div(rows, ROW_TILE) * panels) as task:
        panel, first = k.let(task % panels), k.let(task // panels * ROW_TILE)
        count = k.let(tirx.min(rows - first, ROW_TILE))
        sums = k.scratch("float32", ROW_TILE, PANEL)
        with k.loop(count) as row:
            sums[row, 0] = biases.load((panel, 0), PANEL) if biases else splat(0.0, PANEL)
        multiply_panel(k, isa, format, weight.window(panel), x, first, count, sums)
        store_panel(k, sums, count, result.window(first, shape=(ROW_TILE, width)), panel, activation)
    return k.finish()


def multiply_panel(
    k: Builder, isa: Isa, format: WeightFormat, panel: Array, x: Array, first: Expr, count: Expr, sums: Array
) -> None:
    """Adds to `sums` [row][PANEL] the products of one panel of weights and `count` packed rows from `first` on."""
    if format.quantized and isa.many_rows:
        threshold, wide = isa.many_rows
        with k.when(constant(count, "int32") >= threshold):
            _stream_panel(k, wide, format, panel, x, first, count, sums)
        with k.otherwise():
            _stream_panel(k, isa, format, panel, x, first, count, sums)
    else:
        _stream_panel(k, isa, format, panel, x, first, count, sums)


def _stream_panel(
    k: Builder, isa: Isa, format: WeightFormat, panel: Array, x: Array, first: Expr, count: Expr, sums: Array
) -> None:
    with k.loop(panel.shape[0]) as group:
        block = panel.window(group)
        records = x.window(group, first, shape=(ROW_TILE, x.shape[-1]))
        with k.loop(0, PANEL, isa.lanes * isa.matmul_columns) as column:
            _prefetch_ahead(k, isa, block, column)
            columns = [column + isa.lanes * index for index in range(isa.matmul_columns)]
            hold = _hold_quantized if format.quantized else _hold_floats
            _for_rows(k, count, isa.matmul_rows, hold(k, isa, format, block, columns, records, sums))


def _prefetch_ahead(k: Builder, isa: Isa, block: Array, column: Expr) -> None:
    """These columns' share of a later block. A whole block at once would stall on the cache's miss buffers."""
    size, width = 2 if block.dtype == "float16" else 4, isa.lanes * isa.matmul_columns
    share = block.shape[0] * width // PANEL
    start = k.let(tirx.truncdiv(column, width) * share)
    for offset in range(0, share * size, CACHE_LINE):
        for level, distance in isa.prefetches:
            prefetch(k, block, start + (distance + offset) // size, level=level)


def _for_rows(k: Builder, count: Expr, interleaved: int, update: RowUpdate) -> None:
    whole = k.let(count & -interleaved)
    with k.loop(0, whole, interleaved) as row:
        update([row + index for index in range(interleaved)])
    with k.loop(whole, count) as row:
        update([row])


def _hold_quantized(
    k: Builder, isa: Isa, format: WeightFormat, block: Array, columns: list[Expr], records: Array, sums: Array
) -> RowUpdate:
    decoded = isa.decoded_bits(format)

    def scale(column: Expr) -> Expr:
        pairs = block.load(format.value_words + (column >> 1), isa.lanes // 2)
        stored = isa.to_float(k, tirx.reinterpret(f"float16x{isa.lanes}", pairs))
        return k.let(stored * 2.0 ** (format.decoded_bits - decoded))

    words = [
        [weight_word(isa, format, block, i, column, isa.lanes) for column in columns] for i in range(RECORD_VALUES)
    ]
    weights = isa.hold(k, words, decoded)
    scales = [scale(column) for column in columns]

    def update(rows: list[Expr]) -> None:
        inputs = [records.window(row) for row in rows]
        for row, record, dots in zip(rows, inputs, isa.dots(k, weights, inputs, decoded), strict=True):
            row_scale = k.let(bits(record[RECORD_SCALE], "float32"))
            for column, column_scale, dot in zip(columns, scales, dots, strict=True):
                total = cast(dot, "float32")
                sums[row, column] = fma(total, column_scale * row_scale, sums.load((row, column), isa.lanes))

    return update


def _hold_floats(
    k: Builder, isa: Isa, format: WeightFormat, block: Array, columns: list[Expr], records: Array, sums: Array
) -> RowUpdate:
    weights = [
        [k.let(isa.to_float(k, block.load(index * PANEL + column, isa.lanes))) for column in columns]
        for index in range(format.group)
    ]

    def update(rows: list[Expr]) -> None:
        totals = [[k.let(sums.load((row, column), isa.lanes)) for column in columns] for row in rows]
        inputs = [isa.broadcasts(k, records.window(row), format.group) for row in rows]
        for held in weights:
            for r, value in enumerate(map(next, inputs)):
                totals[r] = [k.let(fma(weight, value, total)) for weight, total in zip(held, totals[r], strict=True)]
        for row, row_totals in zip(rows, totals, strict=True):
            for column, total in zip(columns, row_totals, strict=True):
                sums[row, column] = total

    return update
