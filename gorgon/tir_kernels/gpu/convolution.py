"""The depthwise causal convolution (causal conv1d). Its state is only its last inputs, [d_state][column]."""

import math
from collections.abc import Callable

from tvm import tirx

from gorgon.formats.state import Place
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, equal, select, vector_type
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.commits import commit_threads, own_layer
from gorgon.tir_kernels.gpu.maths import fast_silu
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector, unpack_vector
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate
from gorgon.tir_kernels.ops.rules import CausalConvolution, GatedConvolution
from gorgon.tir_kernels.portable.records import TokenInputs, declare_weights


def state_update(k: GpuBuilder, op: StateUpdate, rule: CausalConvolution) -> None:
    """result [rows, columns] = silu(bias + sum over taps of weight[tap] * x[the ancestor that the tap reaches]).

    No row needs another's result, so a thread takes each vector, prompts and trees alike. A second launch then moves
    each state on to its root, once nothing reads the old one. With gates, the state and the journal hold B * x.
    """
    s = k.state
    inputs = TokenInputs(k, op)
    weights = declare_weights(k, rule)
    lines = k.operand("lines")
    states = k.operand("states")
    journal = k.operand("journal")
    result = k.operand("result")

    gated = isinstance(rule, GatedConvolution)

    def convolved_input(row: Expr, column: Expr, words: int = 1) -> Expr:
        x = inputs[row]["x"].load(column, words)
        return pack_vector(_times(k, unpack_vector(k, x), inputs[row]["B"].load(column, words))) if gated else x

    alignment = math.gcd(rule.columns, *(math.gcd(part.start, part.tensor_width) for part in op.slices))
    words = VECTOR if alignment % VECTOR == 0 else 1
    with k.thread_for_each("rows", rule.columns // words) as (row, index):
        column = k.let(index * words)
        window = _window(k, rule, row, column, words, convolved_input, states)
        zeros = [tirx.const(0.0, "float32")] * words
        sums = unpack_vector(k, weights["bias"].load(column, words)) if rule.biased else zeros
        for tap, values in enumerate(window):
            factors = unpack_vector(k, weights["weight"].load(tap * rule.columns + column, words))
            sums = [k.let(fma(*each)) for each in zip(unpack_vector(k, values), factors, sums, strict=True)]
        if rule.activated:
            sums = [fast_silu(k, y) for y in sums]
        result[row, column] = pack_vector(_times(k, sums, inputs[row]["C"].load(column, words)) if gated else sums)
        with k.when(lines[row] >= 0):
            journal[lines[row], column] = window[-1]

    with k.thread_for_each("sequences", rule.columns) as (entry, column):
        count = k.let(s.batch_chain[entry])
        first_row = k.let(s.root_row[entry] + 1 - count)
        state = _state_of(k, states, rule, s.batch_slot[entry])

        def chain_input(index: Expr) -> Expr:
            return convolved_input(first_row + index, column)

        _append(k, state, column, count, chain_input, has_history=s.batch_start[entry] > 0)


def commit_state(k: GpuBuilder, op: CommitState, rule: CausalConvolution) -> None:
    """Appends the accepted nodes' inputs from the journal, with a thread for each column of each sequence."""
    s = k.state
    lines = k.operand("lines")
    layers = [(k.operand(names["states"]), k.operand(names["journal"])) for names in op.layer_names]
    with (
        commit_threads(k, op, rule.columns) as (entry, column),
        k.when(s.accepted_count[entry] > 1, column < rule.columns),
    ):
        count = k.let(s.accepted_count[entry] - 1)
        for states, journal in own_layer(k, layers):

            def accepted_input(index: Expr, journal: Array = journal) -> Expr:
                return journal[lines[s.accepted_rows[entry, index + 1]], column]

            state = _state_of(k, states, rule, s.batch_slot[entry])
            _append(k, state, column, count, accepted_input, has_history=True)


def _state_of(k: GpuBuilder, states: Array, rule: CausalConvolution, slot: Expr) -> Array:
    return states.view(k.state.state_table[slot], shape=(rule.d_state, rule.columns))


def _times(k: GpuBuilder, values: list[Expr], gates: Expr) -> list[Expr]:
    return [value * gate for value, gate in zip(values, unpack_vector(k, gates), strict=True)]


def _window(
    k: GpuBuilder,
    rule: CausalConvolution,
    row: Expr,
    column: Expr,
    words: int,
    load: Callable[[Expr, Expr, int], Expr],
    states: Array,
) -> list[Expr]:
    """Returns the vectors under the taps, oldest first. It walks up the row's ancestors, and on into the state."""
    s = k.state
    slot = k.let(s.row_place[row, Place.SLOT])
    position = k.let(s.row_place[row, Place.POSITION])
    state = _state_of(k, states, rule, slot)
    newest = k.let(load(row, column, words))
    window = [newest]
    ancestor = row
    state_index = tirx.const(rule.d_state, "int32")
    for age in range(1, rule.taps):
        parent = k.let(s.row_parent[ancestor])
        continues_chain = tirx.all(ancestor > 0, equal(s.row_place[tirx.max(ancestor - 1, 0), Place.SLOT], slot))
        in_batch = k.let(tirx.any(parent >= 0, continues_chain))
        ancestor = k.let(select(in_batch, select(parent >= 0, parent, ancestor - 1), ancestor))
        state_index = k.let(state_index - select(in_batch, 0, 1))
        value = k.register(0.0, vector_type("float32", words))
        with k.when(in_batch):
            value.value = load(ancestor, column, words)
        with k.otherwise(), k.when(position >= age):
            value.value = state.load((state_index, column), words)
        window.insert(0, value.value)
    return window


def _append(
    k: GpuBuilder, state: Array, column: Expr, count: Expr, new_input: Callable[[Expr], Expr], has_history: Condition
) -> None:
    """Shifts `count` inputs into one column of a state. A state without history counts as zeros."""
    d_state = state.extent()
    for target in range(d_state):
        index = k.let(count + target - d_state)
        with k.when(index >= 0):
            state[target, column] = new_input(index)
        with k.otherwise():
            zero = tirx.const(0.0, "float32")
            state[target, column] = tirx.if_then_else(has_history, state[target + count, column], zero)
