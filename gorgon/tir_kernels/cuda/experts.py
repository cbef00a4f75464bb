"""A mixture of gated MLPs, in the CPU's four kernels.

Each pair of a row and one of its experts gets a slot. An expert's slots are consecutive and start a tile, so they are
an ordinary packed input. `used` lists runs of them, each a block's work, and `starts` holds the number of runs.
"""

from enum import IntEnum

from tvm import tirx

from gorgon.formats.weights import PANEL
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.cuda.builder import GpuBuilder
from gorgon.tir_kernels.cuda.fragments import panel_words
from gorgon.tir_kernels.cuda.layout import TILE, row_words
from gorgon.tir_kernels.cuda.packing import Row, tiles_of
from gorgon.tir_kernels.cuda.product import Product, choose_tiling, store_tile
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr
from gorgon.tir_kernels.dsl.maths import sigmoid
from gorgon.tir_kernels.ops.activations import Activation
from gorgon.tir_kernels.ops.experts import ExpertMatmul

_HEIGHTS = (16, 64)
_THREADS = 256


class Run(IntEnum):
    EXPERT = 0
    SLOT = 1
    ROWS = 2


def _height(mixture: ExpertMatmul, rows: int) -> int:
    """The most slots in a run."""
    return _HEIGHTS[rows * mixture.top_k > _HEIGHTS[0] * mixture.experts]


def _most_runs(mixture: ExpertMatmul, rows: int) -> int:
    pairs = rows * mixture.top_k
    return min(pairs, mixture.experts + pairs // _height(mixture, rows))


def _most_slots(k: GpuBuilder, mixture: ExpertMatmul) -> int:
    return round_up(k.capacity.rows * mixture.top_k + (TILE - 1) * mixture.experts, TILE)


def _plan(k: GpuBuilder, mixture: ExpertMatmul, output: bool = False) -> tuple[Array, Array]:
    """`starts` also lists the slots, after the number of runs."""
    starts = k.tensor("starts", "int32", (1 + k.capacity.rows * mixture.top_k,), output)
    return starts, k.tensor("used", "int32", (max(_most_runs(mixture, n) for n in k.bounds("rows")), len(Run)), output)


def _packed_slots(k: GpuBuilder, name: str, mixture: ExpertMatmul, size: int, output: bool = False) -> Array:
    return k.tensor(name, "int32", (_most_slots(k, mixture), row_words(size)), output)


def dispatch(k: GpuBuilder, op: ExpertMatmul) -> None:
    mixture = op
    rows = k.scalar("rows")
    x, chosen = k.tensor("x", "float32", ("rows", mixture.hidden)), k.tensor("chosen", "int32", ("rows", mixture.top_k))
    slots = k.tensor("slots", "int32", ("rows", mixture.top_k), output=True)
    (starts, used), inputs = _plan(k, mixture, output=True), _packed_slots(k, "inputs", mixture, mixture.hidden, True)

    with k.launch(lambda rows: (1, 1, 1, _height(mixture, rows)), _THREADS):
        # The order of the experts, and of each one's rows, is left to chance: no result depends on it.
        counts, firsts = k.shared("int32", mixture.experts + 2), k.shared("int32", mixture.experts)
        taken_slots, taken_runs = mixture.experts, mixture.experts + 1
        with k.thread_loop(mixture.experts + 2) as index:
            counts[index] = 0
        k.barrier()
        with k.thread_loop(rows * mixture.top_k) as pair:
            slots[0, pair] = k.atomic("Add", counts, chosen[0, pair], 1)
        k.barrier()
        with k.thread_loop(mixture.experts) as expert, k.when(counts[expert] > 0):
            count = k.let(counts[expert])
            firsts[expert] = first = k.atomic("Add", counts, taken_slots, (count + (TILE - 1)) & -TILE)
            with k.loop(0, count, k.setting) as start:
                run = used.view(k.atomic("Add", counts, taken_runs, 1))
                run[Run.EXPERT], run[Run.SLOT], run[Run.ROWS] = (
                    expert,
                    first + start,
                    tirx.min(count - start, k.setting),
                )
        k.barrier()
        with k.thread_loop(rows * mixture.top_k) as pair:
            slots[0, pair] = starts[1 + pair] = k.let(slots[0, pair] + firsts[chosen[0, pair]])
        with k.when(k.thread < 1):
            starts[0] = counts[taken_runs]

    with k.launch(lambda rows: (rows,), Row.threads(mixture.hidden)), k.when(k.block[0] < rows):
        row, targets = Row(k, mixture.hidden), [k.let(slots[k.block[0], rank]) for rank in range(mixture.top_k)]
        row.pack(row.load(x.view(k.block[0])), inputs, targets, (mixture.format.input_packing == "quantized"))


def _multiply(
    k: GpuBuilder,
    mixture: ExpertMatmul,
    outputs: int,
    inputs: int,
    activation: Activation | None,
    products: Array,
    names: tuple[str, str],
) -> Array:
    """Declares the plan, the inputs and the weights, and launches their products. Returns `starts`."""
    (starts, used), panels = _plan(k, mixture), ceil_div(outputs, PANEL)
    x = tiles_of(_packed_slots(k, names[0], mixture, inputs), inputs)
    weight = k.tensor(names[1], "int32", (mixture.experts, panels, panel_words(mixture.format, inputs)))
    for height in _HEIGHTS:
        tiling = choose_tiling(k.architecture, mixture.format, height, panels * mixture.top_k, inputs)

        def grid(rows: int) -> tuple[int, int] | None:
            blocks = ceil_div(panels, tiling.panels), _most_runs(mixture, rows)  # noqa: B023
            return blocks if _height(mixture, rows) == height else None  # noqa: B023

        with k.launch(grid, tiling.threads), k.when(k.block[1] < starts[0]):
            expert, first, count = (k.let(used[k.block[1], field]) for field in Run)
            product = Product(k, tiling, mixture.format, inputs, weight.view(expert), k.block[0] * tiling.panels)
            product.run(x.view(first >> 3, shape=x.shape), count, tirx.const(0, "int32"), tiling.steps(inputs), False)
            for tile, sums in product.results():
                store_tile(k, sums, x, products, first + tile * TILE, first + count, product.panel, None, activation)
    return starts


def up(k: GpuBuilder, op: ExpertMatmul) -> None:
    mixture = op
    rows, activations = k.scalar("rows"), k.workspace("float32", _most_slots(k, mixture), mixture.width)
    result = _packed_slots(k, "activations", mixture, mixture.width, output=True)
    starts = _multiply(k, mixture, 2 * mixture.width, mixture.hidden, op.activation, activations, ("inputs", "gate_up"))
    with k.launch(lambda rows: (rows * mixture.top_k,), Row.threads(mixture.width)):
        with k.when(k.block[0] < rows * mixture.top_k):
            row, slot = Row(k, mixture.width), k.let(starts[1 + k.block[0]])
            row.pack(row.load(activations.view(slot)), result, [slot], (mixture.format.input_packing == "quantized"))


def down(k: GpuBuilder, op: ExpertMatmul) -> None:
    mixture = op
    partials = k.tensor("partials", "float32", (_most_slots(k, mixture), mixture.hidden), output=True)
    _multiply(k, mixture, mixture.hidden, mixture.width, None, partials, ("activations", "down"))


def combine(k: GpuBuilder, op: ExpertMatmul) -> None:
    mixture = op
    rows = k.scalar("rows")
    partials = k.tensor("partials", "float32", (_most_slots(k, mixture), mixture.hidden))
    slots = k.tensor("slots", "int32", ("rows", mixture.top_k))
    weights = k.tensor("weights", "float32", ("rows", mixture.top_k))
    addend = k.tensor("shared", "float32", ("rows", mixture.hidden)) if op.has_shared else None
    logits = k.tensor("logits", "float32", ("rows", mixture.experts + 1)) if op.gates_shared else None
    result = k.tensor("result", "float32", ("rows", mixture.hidden), output=True)
    with k.launch(lambda rows: (ceil_div(mixture.hidden, _THREADS), rows), _THREADS):
        row, column = k.block[1], k.let(k.block[0] * _THREADS + k.thread)
        with k.when(row < rows, column < mixture.hidden):
            gate = sigmoid(k, k.let(logits[row, mixture.experts])) if logits else 1.0
            total: Expr = addend[row, column] * gate if addend else 0.0
            for rank in range(mixture.top_k):
                total = k.let(partials[slots[row, rank], column] * weights[row, rank] + total)
            result[row, column] = total
