"""The causal convolution. Its state is only its last inputs, [level][column], so all rows can run at once."""

from collections.abc import Callable

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import GpuBuilder
from gorgon.tir_kernels.cuda.scalars import silu
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate
from gorgon.tir_kernels.ops.rules import CausalConvolution
from gorgon.tir_kernels.portable.records import declare_weights

_THREADS = 256


def state_update(k: GpuBuilder, op: StateUpdate) -> None:
    rule = op.rule
    placement = (op.slices[0].start, op.slices[0].tensor_width)
    s, sequences, rows = k.state, k.scalar("sequences"), k.scalar("rows")
    x = k.tensor("x", "float32", ("rows", placement[1]))
    weights, lines, (units, journal) = (
        declare_weights(k, rule),
        k.operand("lines"),
        (k.operand("states"), k.operand("journal")),
    )
    result = k.tensor("result", "float32", ("rows", rule.columns), output=True)
    blocks, column = ceil_div(rule.columns, _THREADS), k.let(k.block[0] * _THREADS + k.thread)

    with k.launch(lambda rows: (blocks, rows), _THREADS), k.when(k.block[1] < rows, column < rule.columns):
        row = k.block[1]
        slot, position = k.let(s.row_place[row, Place.SLOT]), k.let(s.row_place[row, Place.POSITION])
        state, newest = _state(s, units, rule, slot), k.let(x[row, placement[0] + column])
        window, at, level = [newest], row, tirx.const(rule.depth, "int32")
        for back in range(1, rule.taps):  # along the row's ancestors, and on into the state
            parent = k.let(s.row_parent[at])
            follows = tirx.all(at > 0, equal(s.row_place[tirx.max(at - 1, 0), Place.SLOT], slot))
            inside = k.let(tirx.any(parent >= 0, follows))
            at, level = (
                k.let(select(inside, select(parent >= 0, parent, at - 1), at)),
                k.let(level - select(inside, 0, 1)),
            )
            value = tirx.if_then_else(inside, x[at, placement[0] + column], state[level, column])
            window.insert(0, k.let(select(position >= back, value, 0.0)))
        y = weights["bias"][column] if rule.biased else 0.0
        for tap, value in enumerate(window):
            y = k.let(value * weights["weight"][tap * rule.columns + column] + y)
        result[row, column] = silu(k, y) if rule.activated else y
        with k.when(lines[row] >= 0):
            journal[lines[row], column] = newest

    with (
        k.launch(lambda sequences: (blocks, sequences), _THREADS),
        k.when(k.block[1] < sequences, column < rule.columns),
    ):
        entry = k.block[1]
        count = k.let(s.batch_chain[entry])
        first = k.let(s.root_row[entry] + 1 - count)
        state = _state(s, units, rule, s.batch_slot[entry])
        _shift(k, state, column, count, lambda index: x[first + index, placement[0] + column], s.batch_start[entry] > 0)


def commit_state(k: GpuBuilder, op: CommitState) -> None:
    rule = op.rule
    s, sequences = k.state, k.scalar("sequences")
    lines, (units, journal) = k.operand("lines"), (k.operand("states"), k.operand("journal"))
    with k.launch(lambda sequences: (ceil_div(rule.columns, _THREADS), sequences), _THREADS):
        entry, column = k.block[1], k.let(k.block[0] * _THREADS + k.thread)
        with k.when(entry < sequences, column < rule.columns), k.when(s.accepted_count[entry] > 1):
            state, count = _state(s, units, rule, s.batch_slot[entry]), k.let(s.accepted_count[entry] - 1)
            _shift(
                k, state, column, count, lambda index: journal[lines[s.accepted_rows[entry, index + 1]], column], True
            )


def _state(s: State, units: Array, rule: CausalConvolution, slot: Expr) -> Array:
    return units.view(s.state_table[slot], shape=(rule.depth, rule.columns))


def _shift(k: GpuBuilder, state: Array, column: Expr, count: Expr, new: Callable[[Expr], Expr], begun: Expr) -> None:
    """Appends `count` inputs. A state that has not `begun` counts as zeros."""
    depth = state.shape[0]
    for level in range(depth):
        index = k.let(count + level - depth)
        old = tirx.if_then_else(begun, state[level + count, column], tirx.const(0.0, "float32"))
        state[level, column] = tirx.if_then_else(index >= 0, new(index), old)
