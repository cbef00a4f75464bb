"""One block's share of a matmul: a few panels of weights against a few tiles of packed rows, on tensor cores.

Weights are the left-hand matrix, so that a tile of eight rows costs what one row does. Each warp streams its own panel
through a ring of stages in shared memory. Where panels are few, several warps slice a panel's inputs between them.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias

from tvm import tirx

from gorgon.formats.weights import PANEL, WeightFormat
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda import fragments, ptx
from gorgon.tir_kernels.cuda.architectures import Architecture
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder
from gorgon.tir_kernels.cuda.layout import GROUP, GROUP_WORDS, TILE
from gorgon.tir_kernels.cuda.packing import row_scale
from gorgon.tir_kernels.cuda.scalars import join, silu, split, store_four
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, cast, equal, select
from gorgon.tir_kernels.dsl.maths import activate
from gorgon.tir_kernels.ops.activations import GATE_FUNCTIONS, Activation

# What lane 4 g + t has of a tile: for rows 2 t and 2 t + 1, outputs 4 g to 4 g + 3.
TileSums: TypeAlias = list[list[Expr]]

_HALF_A_PROCESSOR = 113 * 1024  # of shared memory
_LEAST_IN_FLIGHT = 24 * 1024  # bytes of weights that a block must have asked for, to keep memory busy
_MOST_STAGES = 6


@dataclass(frozen=True)
class Tiling:
    rows: int
    panels: int
    slices: int
    groups: int  # that a warp takes from each stage
    stages: int
    wgmma: bool = False

    @property
    def threads(self) -> int:
        return self.panels * self.slices * WARP

    def steps(self, inputs: int) -> int:
        return ceil_div(inputs, GROUP * self.slices * self.groups)

    def slice_words(self, format: WeightFormat) -> int:
        return self.groups * (self.panels * fragments.block_words(format) + self.rows // TILE * GROUP_WORDS)


def choose_tiling(architecture: Architecture, format: WeightFormat, rows: int, panels: int, inputs: int) -> Tiling:
    """For blocks of that many rows, given how many panels there are to keep the GPU busy."""
    wgmma = architecture.wgmma and rows >= 64
    if rows >= 64:
        together, slices, most_groups = rows // 16, 1, 2
    else:
        together = 2 if rows > 16 and panels > 2 * architecture.processors else 1
        slices, most_groups = (
            min(8 // together, 1 << (inputs // (4 * GROUP)).bit_length()),
            4 if (format.input_packing == "quantized") else 2,
        )
    alone = rows > 64 or (rows < 64 and panels <= architecture.processors)  # one block to a processor
    room = architecture.shared_bytes if alone else min(architecture.shared_bytes, _HALF_A_PROCESSOR)
    for groups in (count for count in (4, 2, 1) if count <= most_groups):
        tiling = Tiling(rows, together, slices, groups, 0, wgmma)
        stages = min(room // (4 * slices * tiling.slice_words(format)), _MOST_STAGES)
        in_flight = (stages - 1) * together * slices * groups * 4 * fragments.block_words(format)
        if (stages > 2 or (rows < 64 and in_flight >= _LEAST_IN_FLIGHT)) and inputs >= GROUP * slices * groups:
            break
    return replace(tiling, stages=min(stages, tiling.steps(inputs) + 1 + wgmma))


class Product:
    """`weight` is [panel][words], and `first_panel` the block's. Only `panels` of them exist."""

    def __init__(
        self, k: GpuBuilder, tiling: Tiling, format: WeightFormat, inputs: int, weight: Array, first_panel: Expr
    ) -> None:
        self._k, self._tiling, self._format, self._inputs = k, tiling, format, inputs
        self._seat, self._slice = k.let(k.warp % tiling.panels), k.let(k.warp // tiling.panels)
        self.panel = k.let(first_panel + self._seat)
        self._weight = weight.view(self.panel)
        self._weight_end = k.let(select(self.panel < weight.shape[0], weight.shape[1], 0))
        self._tiles = tiling.rows // TILE
        self._run = tiling.groups * fragments.block_words(format)
        stage_words = tiling.slices * tiling.slice_words(format)
        self._memory = k.shared("int32", max(tiling.stages, ceil_div(self._partial_words, stage_words)), stage_words)
        self._sums = [[[k.register(0.0, "float32") for _ in range(4)] for _ in range(self._tiles)] for _ in range(2)]
        pieces = fragments.block_words(format) // 4
        self._targets = []
        for first in range(0, self._run // 4, WARP):
            block, piece = k.let((k.lane + first) // pieces), k.let((k.lane + first) % pieces)
            self._targets.append(k.let((block * pieces + fragments.swizzled(format, piece)) * 4))

    @property
    def _partial_words(self) -> int:
        return (self._tiling.slices - 1) * self._tiling.panels * self._tiling.rows * PANEL

    def run(self, x: Array, count: Expr, first_step: Expr, end_step: Expr, waits: bool) -> None:
        """Multiplies by `count` rows of the tiles `x`. If it `waits`, weights are on their way before x exists."""
        k, tiling = self._k, self._tiling
        ahead = tiling.stages - 1 - tiling.wgmma  # a stage is in use until the wgmma after next starts
        for stage in range(ahead):
            with k.when(first_step + stage < end_step):
                self._fetch_weights(first_step + stage, stage)
        if waits:
            k.await_inputs()
        for stage in range(ahead):
            with k.when(first_step + stage < end_step):
                self._fetch_rows(x, count, first_step + stage, stage)
            ptx.commit_copies(k)
        current, upcoming = k.register(0), k.register(ahead)
        with k.loop(first_step, end_step) as step:
            ptx.await_copies(ahead - 1)(k)
            if tiling.wgmma:
                ptx.show_to_wgmma(k)
            (k.barrier if tiling.panels > 1 else k.warp_barrier)()
            with k.when(step + ahead < end_step):
                self._fetch_weights(step + ahead, upcoming.value)
                self._fetch_rows(x, count, step + ahead, upcoming.value)
            ptx.commit_copies(k)
            self._multiply(current.value)
            for place in (current, upcoming):
                place.value = select(place.value < tiling.stages - 1, place.value + 1, 0)
        if tiling.wgmma:
            ptx.await_wgmma(0)(k)
            for total in (total for pair in self._sums for tile in pair for total in tile):
                ptx.pin(k, total)

    def results(self) -> Iterator[tuple[int, TileSums]]:
        """Each tile's sums, in the warps that have them whole."""
        k, tiling = self._k, self._tiling

        def own(tile: int, row: int) -> list[Expr]:
            return [self._sums[output // 2][tile][output % 2 * 2 + row].value for output in range(4)]

        parts = k.alias(self._memory, "float32", tiling.slices - 1, tiling.panels, self._tiles, 2, WARP, 4)
        if tiling.slices > 1:
            k.barrier()
            with k.when(self._slice > 0):
                for tile in range(self._tiles):
                    for row in (0, 1):
                        parts[self._slice - 1, self._seat, tile, row, k.lane, 0] = join(own(tile, row))
            k.barrier()
        with k.when(equal(self._slice, 0), self._weight_end > 0):
            for tile in range(self._tiles):
                sums = [k.let(join(own(tile, row))) for row in (0, 1)]
                for other in range(tiling.slices - 1):
                    sums = [k.let(sums[row] + parts.load((other, self._seat, tile, row, k.lane), 4)) for row in (0, 1)]
                yield tile, [split(k, vector, 4) for vector in sums]

    def _in_stage(self, stage: Expr, start: Expr) -> Array:
        offset = stage * self._memory.shape[1] + self._slice * self._tiling.slice_words(self._format) + start
        return self._memory.view(0, offset, shape=(1,))

    def _staged_weights(self, stage: Expr) -> Array:
        return self._in_stage(stage, self._seat * self._run)

    def _staged_rows(self, stage: Expr) -> Array:
        """[tile][group][words]."""
        return self._in_stage(stage, self._tiling.panels * self._run)

    def _fetch_weights(self, step: Expr, stage: Expr) -> None:
        k, target = self._k, self._staged_weights(stage)
        start = k.let((step * self._tiling.slices + self._slice) * self._run + k.lane * 4)
        source, left = self._weight.view(start, shape=(1,)), k.let(self._weight_end - start)
        for turn, offset in enumerate(self._targets):
            with k.when(k.lane < self._run // 4 - turn * WARP if (turn + 1) * WARP > self._run // 4 else True):
                k.copy_async(target.address(offset), source.address(turn * WARP * 4), left > turn * WARP * 4)

    def _fetch_rows(self, x: Array, count: Expr, step: Expr, stage: Expr) -> None:
        """The warps that share them fetch every so many tiles each."""
        k, tiling = self._k, self._tiling
        first = k.let((step * tiling.slices + self._slice) * tiling.groups)
        source = x.view(self._seat, first * GROUP_WORDS + k.lane * 4, shape=x.shape)
        target = self._staged_rows(stage).view(self._seat * tiling.groups * GROUP_WORDS + k.lane * 4, shape=(1,))
        rows_left, groups = k.let(count - self._seat * TILE - (k.lane & 7)), ceil_div(self._inputs, GROUP)
        ragged = groups % (tiling.slices * tiling.groups)
        for tile in range(0, self._tiles, tiling.panels):
            for group in range(tiling.groups):
                wanted = tirx.all(rows_left > tile * TILE, *([first + group < groups] if ragged else []))
                place = (tile * tiling.groups + group) * GROUP_WORDS
                k.copy_async(target.address(place), source.address(tile, group * GROUP_WORDS), wanted)

    def _multiply(self, stage: Expr) -> None:
        k, tiling = self._k, self._tiling
        weights, rows = self._staged_weights(stage), self._staged_rows(stage)
        for group in range(tiling.groups):
            block = weights.view(group * fragments.block_words(self._format), shape=(1,))
            held = fragments.decode(k, self._format, block)
            if tiling.wgmma:
                self._multiply_at_once(held, rows.address(group * GROUP_WORDS))
                continue
            for tile in range(self._tiles):
                chunks = ptx.load_matrices(k, rows.address((tile * tiling.groups + group) * GROUP_WORDS + k.lane * 4))
                for step in (0, 1):
                    for pair, sums in enumerate(self._sums):
                        ptx.mma(k, *sums[tile], *fragments.operand(held, pair, step), *chunks[2 * step : 2 * step + 2])

    def _multiply_at_once(self, held: fragments.Fragments, rows: Expr) -> None:
        k, tiling = self._k, self._tiling
        # A descriptor counts in 16 bytes: the address and the distance between chunks, then that between tiles.
        address = k.let(cast(tirx.call_extern("uint32", "__cvta_generic_to_shared", rows), "int32") >> 4)
        starts = [k.let(((address + 16 * step) & 0x3FFF) | 8 << 16) for step in (0, 1)]
        for value in (value for output in held for value in output):
            ptx.settle(k, value)
        ptx.begin_wgmma(k)
        for step, start in enumerate(starts):
            for pair, sums in enumerate(self._sums):
                totals = [total for tile in sums for total in tile]
                ptx.wgmma(tiling.rows)(k, *totals, *fragments.operand(held, pair, step), start, tiling.groups * 32)
        ptx.commit_wgmma(k)
        ptx.await_wgmma(1)(k)


def store_tile(
    k: GpuBuilder,
    sums: TileSums,
    x: Array,
    result: Array,
    first_row: Expr,
    count: Expr,
    panel: Expr,
    biases: list[Expr] | None,
    activation: Activation | None,
) -> None:
    """Finishes the tile that starts at `first_row` of the tiles `x` and of `result`. Rows from `count` on are void."""
    g, row = k.let(k.lane >> 2), k.let(first_row + (k.lane & 3) * 2)
    function = (
        silu if activation in ("silu", "swiglu") else lambda k, x: activate(k, activation, x) if activation else x
    )
    with k.when(first_row < count):
        scales = [k.let(row_scale(x, tirx.min(row + index, count - 1))) for index in (0, 1)]
        sums = [
            [k.let(value * scale + bias) for value, bias in zip(own, biases or [0.0] * 4, strict=True)]
            for own, scale in zip(sums, scales, strict=True)
        ]
        if activation in GATE_FUNCTIONS:
            # The first half of the lanes has the gates. It finishes the first row, and the other half the second.
            has_gates, values = k.let(g < 4), []
            for first, second in zip(*sums, strict=True):
                other = k.exchange(k.let(select(has_gates, second, first)), 16)
                values.append(k.let(function(k, select(has_gates, first, other)) * select(has_gates, other, second)))
            finished = [(k.let(row + (g >> 2)), panel * (PANEL // 2) + (g & 3) * 4, values)]
        else:
            column = panel * PANEL + g * 4
            finished = [(row + i, column, [k.let(function(k, value)) for value in own]) for i, own in enumerate(sums)]
        for at, column, values in finished:
            with k.when(at < count):
                store_four(k, result.view(at), column, values)
