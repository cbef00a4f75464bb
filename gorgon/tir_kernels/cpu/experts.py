"""A mixture of experts as a grouped GEMM, in four stages: `dispatch`, `up`, `down` and `combine`.

An assignment is a row together with one of its experts. A counting sort makes each expert's assignments consecutive.
A task multiplies a few panels of one expert by all of that expert's rows, so a step reads the weights of each chosen
expert once, and even one row makes many tasks. Each expert's input is packed on its own, as [group][its rows][record].
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.cpu.builder import CpuBuilder
from gorgon.tir_kernels.cpu.epilogue import store_panel
from gorgon.tir_kernels.cpu.matmul import ROW_TILE, multiply_panel, start_sums
from gorgon.tir_kernels.cpu.packing import packer_for
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, select
from gorgon.tir_kernels.dsl.maths import fma, sigmoid
from gorgon.tir_kernels.dsl.vector import splat, vectors
from gorgon.tir_kernels.ops.activations import projected_width
from gorgon.tir_kernels.ops.experts import ExpertMatmul


class _Groups:
    """Which experts have assignments, and where those start. `used` lists them; its last element is their number."""

    def __init__(self, k: CpuBuilder, op: ExpertMatmul, output: bool = False) -> None:
        self._k = k
        self._experts = op.experts
        self.starts = k.tensor("starts", "int32", (op.experts + 1,), output)
        self.used = k.tensor("used", "int32", (op.experts + 1,), output)

    def span(self, expert: Expr) -> tuple[Expr, Expr]:
        """Returns an expert's first assignment, and their number."""
        first = self._k.let(self.starts[expert])
        return first, self._k.let(self.starts[expert + 1] - first)

    @contextmanager
    def tasks(self, parts: int) -> Iterator[tuple[Expr, Expr]]:
        """Makes a task of each part of each used expert, in the order of their weights."""
        with self._k.parallel(self.used[self._experts] * parts) as task:
            expert = self._k.let(self.used[task // parts])
            part = self._k.let(task % parts)
            yield expert, part


class _PackedAssignments:
    """A tensor with a packed row for each assignment."""

    def __init__(
        self, k: CpuBuilder, op: ExpertMatmul, name: str, format: WeightFormat, width: int, output: bool
    ) -> None:
        self.packer = packer_for(k, format.input_packing)
        self.groups = self.packer.groups(width)
        tensor = k.tensor(name, self.packer.dtype, ("rows", op.top_k, self.groups, self.packer.record_size), output)
        self._records = tensor.reshape(k.scalar("rows") * op.top_k, self.groups, self.packer.record_size)

    def of_expert(self, first: Expr, count: Expr) -> Array:
        return self._records.view(first, shape=(self.groups, count, self.packer.record_size))


def _inputs(k: CpuBuilder, op: ExpertMatmul, output: bool = False) -> _PackedAssignments:
    return _PackedAssignments(k, op, "inputs", op.format, op.hidden, output)


def _activations(k: CpuBuilder, op: ExpertMatmul, output: bool = False) -> _PackedAssignments:
    return _PackedAssignments(k, op, "activations", op.down_format, round_up(op.width, PANEL), output)


def _products(k: CpuBuilder, op: ExpertMatmul, output: bool = False) -> Array:
    """Declares the experts' results as [panel][assignment][output], so that a task writes one run."""
    panels = ceil_div(op.hidden, PANEL)
    tensor = k.tensor("products", "float32", (panels, "rows", op.top_k, PANEL), output)
    return tensor.reshape(panels, k.scalar("rows") * op.top_k, PANEL)


@contextmanager
def _row_tiles(k: CpuBuilder, count: Expr) -> Iterator[tuple[Expr, Expr]]:
    with k.loop(0, count, ROW_TILE) as start:
        size = k.let(tirx.min(count - start, ROW_TILE))
        yield start, size


def _panel_bias(bias: Array | None, expert: Expr, panel: Expr) -> Expr | None:
    """A panel past the end gets zeros, so that its activations are zero too."""
    if bias is None:
        return None
    last = bias.extent(1) // PANEL - 1
    return select(panel <= last, bias.load((expert, tirx.min(panel, last) * PANEL), PANEL), 0.0)


def dispatch(k: CpuBuilder, op: ExpertMatmul) -> None:
    """Sorts the assignments by expert, and packs each row once for all its experts."""
    x = k.operand("x")
    chosen = k.operand("chosen")
    assignments = k.tensor("assignments", "int32", ("rows", op.top_k), output=True)
    groups = _Groups(k, op, output=True)
    inputs = _inputs(k, op, output=True)
    packer = inputs.packer

    _sort(k, op, chosen, assignments, groups)
    with k.each_row(k.scalar("rows")) as row:
        packed = k.scratch(packer.dtype, inputs.groups, 1, packer.record_size)
        packer.pack_row(k, x.view(row), packed, 0)
        with k.loop(op.top_k) as rank:
            first, count = groups.span(k.let(chosen[row, rank]))
            target = inputs.of_expert(first, count)
            index = k.let(assignments[row, rank] - first)
            with k.loop(inputs.groups) as group:
                target[group, index, 0] = packed.load(group, packer.record_size)


def _sort(k: CpuBuilder, op: ExpertMatmul, chosen: Array, assignments: Array, groups: _Groups) -> None:
    rows = k.scalar("rows")
    counts = k.scratch("int32", op.experts)
    with k.loop(op.experts) as expert:
        counts[expert] = 0
    with k.loop(rows) as row, k.loop(op.top_k) as rank:
        expert = k.let(chosen[row, rank])
        assignments[row, rank] = counts[expert]
        counts[expert] = counts[expert] + 1

    used = k.register(0)
    groups.starts[0] = 0
    with k.loop(op.experts) as expert:
        groups.starts[expert + 1] = groups.starts[expert] + counts[expert]
        with k.when(counts[expert] > 0):
            groups.used[used.value] = expert
            used.value = used.value + 1
    groups.used[op.experts] = used.value

    with k.loop(rows) as row, k.loop(op.top_k) as rank:
        assignments[row, rank] = assignments[row, rank] + groups.starts[chosen[row, rank]]


def up(k: CpuBuilder, op: ExpertMatmul) -> None:
    """Runs the up projection. A task takes the panels of 32 activations, which are whole groups, and packs them."""
    groups = _Groups(k, op)
    inputs = _inputs(k, op)
    weight = k.operand("gate_up")
    bias = k.operand("gate_up_bias") if op.biased else None
    activations = _activations(k, op, output=True)
    packer = activations.packer
    panels = weight.extent(1)
    task_panels = projected_width(1, op.activation)

    with groups.tasks(ceil_div(panels, task_panels)) as (expert, part):
        first, count = groups.span(expert)
        x = inputs.of_expert(first, count)
        packed = activations.of_expert(first, count)
        packed = packed.view(part * (PANEL // packer.group_size), shape=packed.shape)
        with _row_tiles(k, count) as (start, size):
            activated = k.scratch("float32", ROW_TILE, PANEL)
            with k.loop(task_panels) as index:
                panel = k.let(part * task_panels + index)
                sums = start_sums(k, size, _panel_bias(bias, expert, panel))
                with k.when(panel < panels):
                    multiply_panel(k, op.format, weight.view(expert, panel), x, start, size, sums)
                store_panel(k, sums, size, activated, index, op.activation)
            with k.loop(size) as row:
                packer.pack_row(k, activated.view(row), packed, start + row)


def down(k: CpuBuilder, op: ExpertMatmul) -> None:
    groups = _Groups(k, op)
    activations = _activations(k, op)
    weight = k.operand("down")
    bias = k.operand("down_bias") if op.biased else None
    products = _products(k, op, output=True)

    with groups.tasks(weight.extent(1)) as (expert, panel):
        first, count = groups.span(expert)
        x = activations.of_expert(first, count)
        with _row_tiles(k, count) as (start, size):
            sums = start_sums(k, size, _panel_bias(bias, expert, panel))
            multiply_panel(k, op.down_format, weight.view(expert, panel), x, start, size, sums)
            with k.loop(size) as row:
                products[panel, first + start + row, 0] = sums.load(row, PANEL)


def combine(k: CpuBuilder, op: ExpertMatmul) -> None:
    """Sums each row's weighted results in the order of its choices, wherever the sort put them."""
    products = _products(k, op)
    assignments = k.tensor("assignments", "int32", ("rows", op.top_k))
    weights = k.operand("weights")
    shared = k.operand("shared") if op.has_shared else None
    logits = k.operand("logits") if op.gates_shared else None
    result = k.operand("result")

    with k.each_row(k.scalar("rows")) as row:
        gate = k.let(sigmoid(k, logits[row, op.experts])) if logits else 1.0
        for start, lanes in vectors(k, op.hidden, PANEL):
            total = k.register(shared.load((row, start), lanes) * gate if shared else splat(0.0, lanes))
            with k.loop(op.top_k) as rank:
                product = products.load((start // PANEL, assignments[row, rank]), lanes)
                total.value = fma(product, weights[row, rank], total.value)
            result[row, start] = total.value
