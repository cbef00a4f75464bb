"""Mamba-2's selective state update, which reads and writes a state once per step, however many tokens the step has.

A commit does not touch the state. It leaves the accepted nodes' records beside it as a backlog, which the next scan
applies first.
"""

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Number, bits, equal, select
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP, block_threads
from gorgon.tir_kernels.gpu.mamba2_staging import BlockSlice, SequenceWalk, StagedBacklog, TokenStream
from gorgon.tir_kernels.gpu.maths import fast_exp, fast_silu
from gorgon.tir_kernels.gpu.register_state import RegisterState, StatePartition, StateStack
from gorgon.tir_kernels.gpu.vectors import VECTOR
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.ops.recurrent import StateUpdate
from gorgon.tir_kernels.ops.rules import RECORD_ALIGNMENT, SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays, declare_weights, record_at, time_step

_THREADS = 128  # at most; small blocks spread even one sequence over many multiprocessors
_RESIDENT_BLOCKS = 4  # so that some blocks compute while others wait for their states
_COMMIT_BLOCKS = 3  # that take the records of one backlog in turn
_SMALLEST_SCALE = 1e-9  # below it, dividing a token's values by the scale could overflow


def state_update(k: GpuBuilder, op: StateUpdate, rule: SelectiveUpdate) -> None:
    """S = S * exp(A * step) + step * outer(B, x), and result [rows, columns] = (C @ S + D * x) * silu(z).

    A block holds some columns of one head of one sequence in registers, and takes them through the backlog, the chain
    and the tree. Its speed is that of reading and writing the state, so all else is fetched in the background.
    """
    s = k.state
    sequences = k.scalar("sequences")
    inputs = {name: k.operand(name) for name in rule.inputs}
    weights = declare_weights(k, rule)
    visits = k.operand("visits")
    lines = k.operand("lines")
    states = _declare_states(k, rule)
    journal = k.operand("journal")
    result = k.operand("result")
    span = _block_columns(rule)
    threads = block_threads(StatePartition(rule).threads(span))

    def grid(sequences: int) -> Grid:
        return Grid(rule.columns // span, sequences)

    with k.launch(["sequences"], grid, threads, starts_early=True, resident_blocks=_RESIDENT_BLOCKS):
        # The launch before this one writes only the inputs or the plan of the walk, so the rest is fetched early.
        entry = k.let(tirx.min(k.block_y, sequences - 1))
        part = BlockSlice(k, rule, span)
        stored = _StoredState(k, states, rule, entry)
        held = RegisterState(k, rule, k.thread, part.column, span)
        state = _ScaledState(k, held, part.column)
        chain = k.let(s.batch_chain[entry])
        root = k.let(s.root_row[entry])
        count = k.let(select(k.block_y < sequences, chain + s.tree_size[entry] - 1, 0))
        backlog_length = k.register(0)
        rate = _head_weight(k, weights, "A", part.head)
        dt_bias = _head_weight(k, weights, "dt_bias", part.head)
        skip = _head_weight(k, weights, "D", part.head)
        with k.when(s.batch_start[entry] > 0, count > 0):
            backlog_length.value = bits(stored.backlog_length[0], "int32")
            held.load(stored.state)
        backlog = StagedBacklog(k, rule, part, stored.backlog, backlog_length.value)
        stack = StateStack(k, [*held.registers, state.scale])
        k.await_inputs()

        stream = TokenStream(k, op, inputs, part, SequenceWalk(visits, lines, root, chain, count))
        with stream.each_chunk() as chunk:
            with k.when(chunk.first < 1), backlog.each_record() as (step, decay, token):
                state.advance(step, decay, token)

            # Lane i computes the time step and the decay of the chunk's token i, for all lanes.
            lane_token = stream.token(chunk.first + tirx.min(k.lane, chunk.size - 1))
            steps = time_step(k, rule, lane_token["dt"][0] + dt_bias)
            decays = fast_exp(k, steps * rate)

            with k.loop(k.warp, chunk.size, threads // WARP) as index:
                line = k.shuffle(chunk.line, index)
                step = k.shuffle(steps, index)
                decay = k.shuffle(decays, index)
                with k.when(line >= 0):
                    part.write_record(record_at(rule, journal, line), stream.token(chunk.first + index), step, decay)

            with k.loop(chunk.size) as index:
                row = k.shuffle(chunk.row, index)
                heights = k.shuffle(chunk.heights, index)
                step = k.shuffle(steps, index)
                decay = k.shuffle(decays, index)
                token = stream.token(chunk.first + index)
                with k.when(row > root):
                    stack.visit(old=k.let(heights % MAX_DEPTH), new=k.let(heights // MAX_DEPTH))
                state.advance(step, decay, token)
                y = state.output(token, skip, rule.gated)
                with k.when(held.writes_output):
                    result[row, held.output_column] = y
                with k.when(equal(row, root)):
                    state.apply_scale()
                    held.store(stored.state)


def commit_state(k: GpuBuilder, rule: SelectiveUpdate) -> None:
    """Replaces each backlog, which the scan has just applied, with the accepted nodes' records. It is only a copy."""
    s = k.state
    sequences = k.scalar("sequences")
    lines = k.operand("lines")
    states = _declare_states(k, rule)
    journal = k.operand("journal")
    blocks = ceil_div(rule.update_size, VECTOR * _THREADS)
    with k.launch(["sequences"], lambda sequences: Grid(blocks, sequences, _COMMIT_BLOCKS), _THREADS):
        entry = k.block_y
        start = k.let((k.block_x * _THREADS + k.thread) * VECTOR)
        with k.when(entry < sequences, start < rule.update_size):
            stored = _StoredState(k, states, rule, entry)
            count = k.let(tirx.max(s.accepted_count[entry] - 1, 0))
            with k.when(start < 1, k.block_z < 1):
                stored.backlog_length[0] = bits(count, "float32")
            with k.loop(k.block_z, count, _COMMIT_BLOCKS) as index:
                line = lines[s.accepted_rows[entry, index + 1]]
                stored.backlog[index, start] = journal.load((line, start), VECTOR)


def _block_columns(rule: SelectiveUpdate) -> int:
    """Returns the most columns that divide a head and that one block can hold."""
    partition = StatePartition(rule)
    spans = range(partition.columns, rule.width + 1, partition.columns)
    return max(span for span in spans if rule.width % span == 0 and partition.threads(span) <= _THREADS)


def _head_weight(k: GpuBuilder, weights: Arrays, name: str, head: Expr) -> Number:
    """Loads one head's weight, which counts as zero if the rule lacks it."""
    return k.let(weights[name][head]) if name in weights else 0.0


def _state_size(rule: SelectiveUpdate) -> int:
    return round_up(rule.columns * rule.d_state, RECORD_ALIGNMENT)


def _declare_states(k: GpuBuilder, rule: SelectiveUpdate) -> Array:
    """Each holds the state, the length of the backlog as the bits of an int32, and the backlog's records."""
    return k.operand("states", shape=(UNITS, _state_size(rule) + RECORD_ALIGNMENT + MAX_DEPTH * rule.update_size))


class _StoredState:
    """The parts of one sequence's state in global memory."""

    def __init__(self, k: GpuBuilder, states: Array, rule: SelectiveUpdate, entry: Expr) -> None:
        self.state = states.view(k.state.state_table[k.state.batch_slot[entry]])
        self.backlog_length = self.state.view(_state_size(rule), shape=(1,))
        self.backlog = self.state.view(_state_size(rule) + RECORD_ALIGNMENT, shape=(MAX_DEPTH, rule.update_size))


class _ScaledState:
    """S = scale * registers. A head has one decay, so decaying the state is one multiplication of the scale.

    A token then costs each element one multiply-add to enter, and one to be read out.
    """

    def __init__(self, k: GpuBuilder, held: RegisterState, first_column: Expr) -> None:
        self._k = k
        self._held = held
        self._first_column = first_column  # of the block, at which a staged token's x and z begin
        self.scale = k.register(1.0, "float32")

    def advance(self, step: Expr, decay: Expr, token: Arrays) -> None:
        k = self._k
        key = self._held.load_along_d_state(token["B"])
        xs = self._held.load_along_columns(token["x"], 0 - self._first_column)
        self.scale.value = self.scale.value * decay
        with k.when(self.scale.value < _SMALLEST_SCALE):
            self.apply_scale()
        factor = k.let(step * k.fast_reciprocal(self.scale.value))
        values = [k.let(x * factor) for x in xs]
        self._held.add_outer(key, values)

    def output(self, token: Arrays, skip: Number, gated: bool) -> Expr:
        """Returns the token's output for this lane's `output_column`."""
        column = self._held.output_column - self._first_column
        query = self._held.load_along_d_state(token["C"])
        y = self._held.output_dot(query) * self.scale.value + token["x"][column] * skip
        return self._k.let(y * fast_silu(self._k, token["z"][column]) if gated else y)

    def apply_scale(self) -> None:
        """Makes the registers the true state."""
        scale = self.scale.value
        for register in self._held.registers:
            register.value = register.value * scale
        self.scale.value = 1.0
