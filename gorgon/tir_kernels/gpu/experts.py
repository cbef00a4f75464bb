"""The first and the last stage of a mixture of experts. A back end puts its grouped GEMMs between them.

Each pair of a row and one of its experts gets a slot. An expert's slots are consecutive and start a tile, so they are
an ordinary packed input. They are cut into runs, each of which is the work of one block of a GEMM.
"""

from collections.abc import Callable
from enum import IntEnum

from tvm import tirx

from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Number
from gorgon.tir_kernels.dsl.maths import sigmoid
from gorgon.tir_kernels.gpu.block_row import BlockRow, row_threads
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid, GridRule
from gorgon.tir_kernels.gpu.packing import PACKERS, TILE, as_tiles, gather_tile, row_words
from gorgon.tir_kernels.gpu.simt import DEFAULT_THREADS
from gorgon.tir_kernels.ops.experts import ExpertMatmul

# The most slots in a run: few while the average expert has no more than that, and else many.
SHORT_RUN = 16
LONG_RUN = 64
_EXPERTS_PER_PAIR = 8  # with so many or more, few pairs share an expert


class RunField(IntEnum):
    EXPERT = 0
    FIRST_SLOT = 1
    SLOT_COUNT = 2


def run_length(op: ExpertMatmul, rows: int) -> int:
    """Returns the most slots in a run, for the bucket with that many rows."""
    if not is_sorted(op, rows):
        return 1
    return LONG_RUN if rows * op.top_k > SHORT_RUN * op.experts else SHORT_RUN


def is_sorted(op: ExpertMatmul, rows: int) -> bool:
    """Returns whether a bucket groups its pairs by expert. If not, each pair is a run, which saves a launch."""
    return rows > 1 and rows * op.top_k * _EXPERTS_PER_PAIR > op.experts


def max_runs(op: ExpertMatmul, rows: int) -> int:
    """Returns the most runs that so many rows can make. Each expert may have one that is not full."""
    pairs = rows * op.top_k
    return min(pairs, op.experts + pairs // run_length(op, rows))


def max_slots(k: GpuBuilder, op: ExpertMatmul) -> int:
    return _slot_bound(op, k.capacity.rows)


def _slot_bound(op: ExpertMatmul, rows: int) -> int:
    return round_up(rows * op.top_k + (TILE - 1) * op.experts, TILE)


# The tensors that the stages hand on. The stage that writes one declares it as an `output`.


def declare_slots(k: GpuBuilder, op: ExpertMatmul, output: bool = False) -> Array:
    """Declares the slot of each pair, [rows, top_k]."""
    return k.tensor("slots", "int32", ("rows", op.top_k), output)


def declare_runs(k: GpuBuilder, op: ExpertMatmul, output: bool = False) -> tuple[Array, Array]:
    """Declares the number of runs, and their fields."""
    most = max(max_runs(op, rows) for rows in k.bounds("rows"))
    return k.tensor("run_count", "int32", (1,), output), k.tensor("runs", "int32", (most, len(RunField)), output)


def declare_packed_slots(k: GpuBuilder, op: ExpertMatmul, name: str, width: int, output: bool = False) -> Array:
    """Declares a packed row for each slot, as [tile][word]."""
    return as_tiles(k.tensor(name, "int32", (max_slots(k, op), row_words(width)), output))


def declare_partials(k: GpuBuilder, op: ExpertMatmul, output: bool = False) -> Array:
    """Declares each slot's result before it is weighted, [slots, hidden]."""
    return k.tensor("partials", "float32", (max_slots(k, op), op.hidden), output)


def dispatch(k: GpuBuilder, op: ExpertMatmul) -> None:
    """Token permutation: groups the pairs by expert, and packs x [rows, hidden] into their slots.

    One block does a counting sort of the pairs. Then a block for each row packs it once, and stores it `top_k` times.
    A prompt would make too many scattered stores, so its rows are packed in place, and each tile of slots gathers them.
    """
    rows = k.scalar("rows")
    pairs = rows * op.top_k
    x = k.operand("x")
    chosen = k.operand("chosen")
    slots = declare_slots(k, op, output=True)
    run_count, runs = declare_runs(k, op, output=True)
    inputs = declare_packed_slots(k, op, "inputs", op.hidden, output=True)

    # What this launch splits is each expert's slots, so its `split_count` is the number of them in a run.
    def sorting_grid(rows: int) -> Grid | None:
        return Grid(split_count=run_length(op, rows)) if is_sorted(op, rows) else None

    with k.launch(["rows"], sorting_grid, DEFAULT_THREADS):
        _sort_pairs(k, op.experts, chosen.reshape(pairs), slots.reshape(pairs), run_count, runs)

    def pack(row: Expr, tiles: Array, targets: list[Expr]) -> None:
        held = BlockRow(k, op.hidden)
        PACKERS[op.format.input_packing].pack(k, held, held.load(x.view(row)), tiles, targets)

    def grid_for(length: int, blocks: Callable[[int], int]) -> GridRule:
        return lambda rows: Grid(blocks(rows)) if run_length(op, rows) == length else None

    threads = row_threads(op.hidden)
    with k.launch(["rows"], grid_for(1, lambda rows: rows * op.top_k), threads), k.when(k.block_x < pairs):
        pack(k.block_x // op.top_k, inputs, [k.block_x * TILE])
        with k.when(k.thread < 1):
            slots.reshape(pairs)[k.block_x] = k.block_x * TILE

    with k.launch(["rows"], grid_for(SHORT_RUN, lambda rows: rows), threads), k.when(k.block_x < rows):
        pack(k.block_x, inputs, [k.let(slots[k.block_x, rank]) for rank in range(op.top_k)])

    packed = as_tiles(k.workspace("packed_rows", "int32", k.capacity.rows, row_words(op.hidden)))
    slot_rows = k.workspace("slot_rows", "int32", max_slots(k, op))
    with k.launch(["rows"], grid_for(LONG_RUN, lambda rows: rows), threads), k.when(k.block_x < rows):
        pack(k.block_x, packed, [k.block_x])
        with k.thread_loop(op.top_k) as rank:
            slot_rows[slots[k.block_x, rank]] = k.block_x
    with k.launch(["rows"], grid_for(LONG_RUN, lambda rows: _slot_bound(op, rows) // TILE), DEFAULT_THREADS):
        slot = k.let(k.block_x * TILE + (k.thread & (TILE - 1)))
        row = k.let(tirx.max(tirx.min(slot_rows[slot], rows - 1), 0))  # an unused slot names any row
        gather_tile(k, packed, row, inputs, slot)


def _sort_pairs(k: GpuBuilder, experts: int, chosen: Array, slots: Array, run_count: Array, runs: Array) -> None:
    """Atomics leave the order of the experts, and of each one's rows, to chance. No result depends on it."""
    pairs = chosen.shape[0]
    counters = k.shared("int32", experts + 2)  # each expert's pairs, and then these two
    slots_taken = experts
    runs_taken = experts + 1
    first_slots = k.shared("int32", experts)
    with k.thread_loop(experts + 2) as index:
        counters[index] = 0
    k.barrier()
    with k.thread_loop(pairs) as pair:
        slots[pair] = k.atomic_add(counters, chosen[pair], 1)  # as yet, its rank within its expert
    k.barrier()
    with k.thread_loop(experts) as expert, k.when(counters[expert] > 0):
        count = k.let(counters[expert])
        first = k.atomic_add(counters, slots_taken, (count + (TILE - 1)) & -TILE)
        first_slots[expert] = first
        with k.loop(0, count, k.split_count) as start:
            run = runs.view(k.atomic_add(counters, runs_taken, 1))
            run[RunField.EXPERT] = expert
            run[RunField.FIRST_SLOT] = first + start
            run[RunField.SLOT_COUNT] = tirx.min(count - start, k.split_count)
    k.barrier()
    with k.thread_loop(pairs) as pair:
        slots[pair] = slots[pair] + first_slots[chosen[pair]]
    with k.when(k.thread < 1):
        run_count[0] = counters[runs_taken]


def pack_slots(k: GpuBuilder, op: ExpertMatmul, values: Array, tiles: Array) -> None:
    """Adds a launch that packs the used slots of `values` [slots, width] for `down`, with a block for each pair."""
    width = values.extent(1)
    pairs = k.scalar("rows") * op.top_k
    slots = declare_slots(k, op).reshape(pairs)
    with k.launch(["rows"], lambda rows: Grid(rows * op.top_k), row_threads(width), starts_early=True, brief=True):
        held = BlockRow(k, width)
        slot = k.let(tirx.if_then_else(k.block_x < pairs, slots[k.block_x], -1))
        k.await_inputs()
        with k.when(slot >= 0):
            PACKERS[op.down_format.input_packing].pack(k, held, held.load(values.view(slot)), tiles, [slot])


def combine(k: GpuBuilder, op: ExpertMatmul) -> None:
    """result [rows, hidden] = gate * shared + sum over ranks of weights[rank] * partials[slot of the rank].

    A thread gathers one element. It adds in the order of the ranks, whatever order the slots have.
    """
    partials = declare_partials(k, op)
    slots = declare_slots(k, op)
    weights = k.operand("weights")
    shared = k.operand("shared") if op.has_shared else None
    logits = k.operand("logits") if op.gates_shared else None
    result = k.operand("result")
    with k.thread_for_each("rows", op.hidden, brief=True) as (row, column):
        gate = sigmoid(k, k.let(logits[row, op.experts])) if logits else 1.0
        total: Number = shared[row, column] * gate if shared else 0.0
        for rank in range(op.top_k):
            total = k.let(partials[slots[row, rank], column] * weights[row, rank] + total)
        result[row, column] = total
