"""A mixture of gated MLPs, in four kernels: `dispatch`, `up`, `down` and `combine`.

Each pair of a row and one of its experts gets a slot, and an expert's slots are consecutive. A task multiplies a few
panels of one expert by all of that expert's rows, so a step reads the weights of each chosen expert once, and even one
row makes many tasks. Each expert's input is packed on its own, as [group][its rows][record].
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.weights.layout import PANEL, WeightFormat
from gorgon.tir_kernels.cpu.epilogue import Activation, store_panel
from gorgon.tir_kernels.cpu.isa import Isa
from gorgon.tir_kernels.cpu.matmul import ROW_TILE, multiply_panel
from gorgon.tir_kernels.cpu.packing import each_row, pack_row, packed_type
from gorgon.tir_kernels.dsl.builder import Array, Builder, Expr, Kernel
from gorgon.tir_kernels.dsl.vector import ceil_div, exp, fma, round_up, splat, vectors


@dataclass(frozen=True)
class Mixture:
    format: WeightFormat
    experts: int
    chosen: int  # by each row
    hidden: int
    width: int  # of one expert

    @property
    def name(self) -> str:
        return f"{self.format.name}_{self.chosen}_of_{self.experts}_{self.hidden}x{self.width}"


class _Plan:
    """Which experts have rows, and where. `used` lists them, and its last element is their number."""

    def __init__(self, k: Builder, mixture: Mixture, output: bool = False) -> None:
        self._k, self._experts = k, mixture.experts
        self.starts = k.tensor("starts", "int32", (mixture.experts + 1,), output)
        self.used = k.tensor("used", "int32", (mixture.experts + 1,), output)

    def span(self, expert: Expr) -> tuple[Expr, Expr]:
        """An expert's first slot and number of rows."""
        first = self._k.let(self.starts[expert])
        return first, self._k.let(self.starts[expert + 1] - first)

    @contextmanager
    def tasks(self, parts: int) -> Iterator[tuple[Expr, Expr]]:
        """Each part of each used expert, in the order of their weights."""
        with self._k.parallel(self.used[self._experts] * parts) as task:
            yield self._k.let(self.used[task // parts]), self._k.let(task % parts)


def _packed_slots(k: Builder, name: str, mixture: Mixture, rows: Expr, size: int, output: bool = False) -> Array:
    dtype, (groups, _, record) = packed_type(rows, size, mixture.format.quantized)
    tensor = k.tensor(name, dtype, (rows, mixture.chosen, groups, record), output)
    return tensor.window(0, shape=(rows * mixture.chosen, groups, record))


def _rows_of(slots: Array, first: Expr, count: Expr) -> Array:
    """One expert's packed input."""
    _, groups, record = slots.shape
    return slots.window(first, shape=(groups, count, record))


def _partials(k: Builder, mixture: Mixture, rows: Expr, output: bool = False) -> Array:
    """The experts' results as [panel][slot][output], so that a task writes one run."""
    panels = ceil_div(mixture.hidden, PANEL)
    tensor = k.tensor("partials", "float32", (panels, rows, mixture.chosen, PANEL), output)
    return tensor.window(0, shape=(panels, rows * mixture.chosen, PANEL))


def dispatch(mixture: Mixture) -> Kernel:
    """Sorts the choices by expert, and packs each row once for all its experts. Yields slots, the plan, and inputs."""
    k = Builder(f"dispatch_{mixture.name}")
    rows = k.scalar("rows")
    x = k.tensor("x", "float32", (rows, mixture.hidden))
    chosen = k.tensor("chosen", "int32", (rows, mixture.chosen))
    slots = k.tensor("slots", "int32", (rows, mixture.chosen), output=True)
    plan = _Plan(k, mixture, output=True)
    inputs = _packed_slots(k, "inputs", mixture, rows, mixture.hidden, output=True)
    _, groups, record = inputs.shape

    _sort(k, mixture.experts, chosen, slots, plan)
    with each_row(k, rows) as row:
        packed = k.scratch(inputs.dtype, groups, 1, record)
        pack_row(k, x.window(row), packed, 0)
        with k.loop(mixture.chosen) as rank:
            first, count = plan.span(k.let(chosen[row, rank]))
            target, place = _rows_of(inputs, first, count), k.let(slots[row, rank] - first)
            with k.loop(groups) as group:
                target[group, place, 0] = packed.load(group, record)
    return k.finish()


def _sort(k: Builder, experts: int, chosen: Array, slots: Array, plan: _Plan) -> None:
    rows, ranks = chosen.shape
    counts = k.scratch("int32", experts)
    with k.loop(experts) as expert:
        counts[expert] = 0
    with k.loop(rows) as row, k.loop(ranks) as rank:
        expert = k.let(chosen[row, rank])
        slots[row, rank] = counts[expert]
        counts[expert] = counts[expert] + 1
    used = k.register(0)
    plan.starts[0] = 0
    with k.loop(experts) as expert:
        plan.starts[expert + 1] = plan.starts[expert] + counts[expert]
        with k.when(counts[expert] > 0):
            plan.used[used.value] = expert
            used.value = used.value + 1
    plan.used[experts] = used.value
    with k.loop(rows) as row, k.loop(ranks) as rank:
        slots[row, rank] = slots[row, rank] + plan.starts[chosen[row, rank]]


@contextmanager
def _tiles(k: Builder, count: Expr) -> Iterator[tuple[Expr, Expr]]:
    with k.loop(0, count, ROW_TILE) as start:
        yield start, k.let(tirx.min(count - start, ROW_TILE))


def _empty_sums(k: Builder, count: Expr) -> Array:
    sums = k.scratch("float32", ROW_TILE, PANEL)
    with k.loop(count) as row:
        sums[row, 0] = splat(0.0, PANEL)
    return sums


def up(isa: Isa, mixture: Mixture, activation: Activation) -> Kernel:
    """The gated projection. Two panels give one quantisation group, so a task also packs its results for `down`."""
    k = Builder(f"experts_up_{mixture.name}_{activation}")
    format, rows, plan = mixture.format, k.scalar("rows"), _Plan(k, mixture)
    panels, _, _ = shape = format.shape(2 * mixture.width, mixture.hidden)
    inputs = _packed_slots(k, "inputs", mixture, rows, mixture.hidden)
    weight = k.tensor("weight", format.dtype, (mixture.experts, *shape))
    result = _packed_slots(k, "result", mixture, rows, round_up(mixture.width, PANEL), output=True)

    with plan.tasks(ceil_div(panels, 2)) as (expert, pair):
        first, count = plan.span(expert)
        x, packed = _rows_of(inputs, first, count), _rows_of(result, first, count)
        packed = packed.window(pair * (PANEL // format.group), shape=packed.shape)
        with _tiles(k, count) as (start, size):
            activations = k.scratch("float32", ROW_TILE, PANEL)
            with k.loop(2) as half:
                sums, panel = _empty_sums(k, size), k.let(2 * pair + half)
                with k.when(panel < panels):
                    multiply_panel(k, isa, format, weight.window(expert, panel), x, start, size, sums)
                store_panel(k, sums, size, activations, half, activation)
            with k.loop(size) as row:
                pack_row(k, activations.window(row), packed, start + row)
    return k.finish()


def down(isa: Isa, mixture: Mixture) -> Kernel:
    k = Builder(f"experts_down_{mixture.name}")
    format, rows, plan = mixture.format, k.scalar("rows"), _Plan(k, mixture)
    panels, _, _ = shape = format.shape(mixture.hidden, mixture.width)
    inputs = _packed_slots(k, "inputs", mixture, rows, round_up(mixture.width, PANEL))
    weight = k.tensor("weight", format.dtype, (mixture.experts, *shape))
    partials = _partials(k, mixture, rows, output=True)

    with plan.tasks(panels) as (expert, panel):
        first, count = plan.span(expert)
        with _tiles(k, count) as (start, size):
            sums = _empty_sums(k, size)
            x = _rows_of(inputs, first, count)
            multiply_panel(k, isa, format, weight.window(expert, panel), x, start, size, sums)
            with k.loop(size) as row:
                partials[panel, first + start + row, 0] = sums.load(row, PANEL)
    return k.finish()


def combine(mixture: Mixture, shared: bool = False, gated: bool = False) -> Kernel:
    """Sums each row's weighted results in the order of its choices, whatever slots they had.

    The sum starts from a `shared` expert's result. If `gated`, that is scaled by the sigmoid of the last router logit.
    """
    k = Builder(f"combine_{mixture.name}{'_shared' * shared}{'_gated' * gated}")
    rows = k.scalar("rows")
    partials = _partials(k, mixture, rows)
    slots = k.tensor("slots", "int32", (rows, mixture.chosen))
    weights = k.tensor("weights", "float32", (rows, mixture.chosen))
    addend = k.tensor("shared", "float32", (rows, mixture.hidden)) if shared else None
    logits = k.tensor("logits", "float32", (rows, mixture.experts + 1)) if gated else None
    result = k.tensor("result", "float32", (rows, mixture.hidden), output=True)

    with each_row(k, rows) as row:
        gate = k.let(1.0 / (exp(k, logits[row, mixture.experts] * -1.0) + 1.0)) if logits else 1.0
        for start, lanes in vectors(k, mixture.hidden, PANEL):
            total = k.register(addend.load((row, start), lanes) * gate if addend else splat(0.0, lanes))
            with k.loop(mixture.chosen) as rank:
                partial = partials.load((start // PANEL, slots[row, rank]), lanes)
                total.value = fma(partial, weights[row, rank], total.value)
            result[row, start] = total.value
    return k.finish()
