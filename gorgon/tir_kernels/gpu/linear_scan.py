"""The scan of Mamba-2 and the gated delta rule, token by token, and its commit.

A token takes the same operations in the same order whether it is in a chain, in a tree or in a backlog, and under
every tiling. Its output and the state after it therefore have the same bits in all of those.
"""

import operator
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Number, bits, equal, select
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.commits import commit_threads, own_layer
from gorgon.tir_kernels.gpu.launches import Grid
from gorgon.tir_kernels.gpu.limits import WARP, block_threads
from gorgon.tir_kernels.gpu.linear_recurrence import (
    Head,
    LinearRule,
    ScanOperands,
    StoredState,
    declare_states,
    inverse_length,
    is_normalized,
    key_heads,
    linear_record,
    query_scale,
)
from gorgon.tir_kernels.gpu.linear_staging import (
    GROUP,
    BlockSlice,
    SequenceWalk,
    StagedBacklog,
    TokenGroup,
    TokenStream,
    turns,
    warp_starts,
)
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.gpu.register_state import RegisterState, StatePartition, StateStack
from gorgon.tir_kernels.gpu.vectors import VECTOR, load_vector, pack_vector, unpack_vector
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate
from gorgon.tir_kernels.ops.rules import DeltaRule

_THREADS = 128  # at most; small blocks spread even one sequence over many multiprocessors


@dataclass(frozen=True)
class _Tiling:
    columns: int  # the most that a thread holds
    resident_blocks: int  # so that some compute while others wait for their states


# With few sequences a step takes as long as one warp does, so each warp gets little. With many it takes as long as
# moving the states does, and a thread that holds more columns spends less on loading keys and queries.
_NARROW = _Tiling(columns=2, resident_blocks=4)
_WIDE = _Tiling(columns=4, resident_blocks=3)
_WIDE_FROM = 0.75  # blocks of the wide tiling for each multiprocessor


def state_update(k: GpuBuilder, op: StateUpdate, rule: LinearRule) -> None:
    """A block holds some columns of one head in registers, and takes them through a backlog, a chain and a tree."""
    operands = ScanOperands(k, op, rule)
    long_chain = k.scan_long_chains(operands)
    wide_blocks = rule.columns // _block_columns(rule, _WIDE)
    wide_from = _WIDE_FROM * k.limits.multiprocessors / wide_blocks
    bounds = k.bounds("sequences")
    for tiling, served in (
        (_NARROW, [bound for bound in bounds if bound < wide_from]),
        (_WIDE, [bound for bound in bounds if bound >= wide_from]),
    ):
        if served:
            _launch(k, operands, tiling, served, long_chain)


def commit_state(k: GpuBuilder, op: CommitState, rule: LinearRule) -> None:
    """Replaces each backlog, which the scan has just applied, with the accepted nodes' records. It is only a copy."""
    s = k.state
    lines = k.operand("lines")
    layers = [(declare_states(k, rule, names["states"]), k.operand(names["journal"])) for names in op.layer_names]
    with commit_threads(k, op, rule.update_size // VECTOR) as (entry, thread):
        start = k.let(thread * VECTOR)
        count = k.let(tirx.max(s.accepted_count[entry] - 1, 0))
        lane_line = k.let(tirx.if_then_else(k.lane < count, lines[s.accepted_rows[entry, k.lane + 1]], 0))
        for states, journal in own_layer(k, layers):
            stored = StoredState(k, states, rule, entry)
            with k.when(thread < 1):
                stored.backlog_length[0] = bits(count, "float32")
            with k.loop(count) as index:
                line = k.shuffle(lane_line, index)
                with k.when(start < rule.update_size):
                    stored.backlog[index, start] = journal.load((line, start), VECTOR)


def _block_columns(rule: LinearRule, tiling: _Tiling) -> int:
    """Returns the most columns that divide a head and that one block can hold."""
    partition = StatePartition(rule, tiling.columns)
    spans = range(partition.columns, rule.width + 1, partition.columns)
    return max(span for span in spans if rule.width % span == 0 and partition.threads(span) <= _THREADS)


def _launch(k: GpuBuilder, operands: ScanOperands, tiling: _Tiling, bounds: list[int], long_chain: int | None) -> None:
    """Serves the buckets with those bounds. Earlier launches have taken the chains of `long_chain` rows or more."""
    s = k.state
    rule = operands.rule
    partition = StatePartition(rule, tiling.columns)
    span = _block_columns(rule, tiling)
    threads = block_threads(partition.threads(span))

    def grid(sequences: int) -> Grid | None:
        return Grid(rule.columns // span, sequences) if sequences in bounds else None

    with k.launch(["sequences"], grid, threads, starts_early=True, resident_blocks=tiling.resident_blocks):
        # The launch before this one writes only the inputs, or the state after a long chain. The rest comes early.
        entry = k.block_y
        part = BlockSlice(k, rule, span)
        stored = StoredState(k, operands.states, rule, entry)
        head = Head(k, operands, part.head)
        is_used = k.let(entry < operands.sequences)
        is_long = k.let(tirx.all(is_used, s.batch_chain[entry] >= long_chain)) if long_chain else tirx.const(False)
        chain = k.let(select(is_long, 0, s.batch_chain[entry]))
        count = k.let(select(is_used, chain + s.tree_size[entry] - 1, 0))
        walk = SequenceWalk(k.let(s.root_row[entry]), chain, count)
        has_history = k.let(tirx.any(s.batch_start[entry] > 0, is_long))

        held = RegisterState(k, partition, k.thread, part.column, span)
        dots_size = GROUP * (threads + 1) * partition.columns
        memory = k.shared("float32", max(StagedBacklog.size(part), dots_size))  # the backlog is spent before the dots
        backlog_length = k.register(0)
        with k.when(is_long):
            k.await_inputs()
        with k.when(has_history, count > 0):
            backlog_length.value = select(is_long, 0, bits(stored.backlog_length[0], "int32"))
            held.load(stored.state)
        stream = TokenStream(k, operands, part, walk)
        backlog = StagedBacklog(k, rule, part, stored.backlog, backlog_length.value, memory)
        scan = _Scan(k, operands, part, head, held, stream, memory.reshape(GROUP, threads + 1, partition.columns))

        k.await_inputs()
        stream.start()
        with k.when(backlog_length.value > 0):
            k.await_copies(pending=1)
            k.barrier()
            with backlog.each_record() as (decay, record):
                key = held.load_along_d_state(record["key"])
                held.add_outer(key, scan.own_columns(record["value"]), lambda column, index: decay)
        with stream.each_group() as group:
            factors = scan.factors(group)
            with k.loop(group.size) as index:
                scan.advance(group, factors, index)
                with k.when(equal(group.first + index + 1, chain)):
                    held.store(stored.state)
            k.warp_barrier()
            scan.finish(group, factors)


@dataclass(frozen=True)
class _Factors:
    """Lane i has those of a group's token i % GROUP. They hold the norms, so keys and queries stay as they came."""

    decay: Expr
    gain: Expr  # written = gain * (value - recall * key @ S), with the state before the token
    recall: Expr | None
    query: Expr | None  # multiplies query @ S


class _Scan:
    """Takes one thread's part of a state through a walk.

    Only what the next token needs is done in the serial loop. Each lane leaves its part of query @ S in `dots`, and
    the lanes that share columns then finish a token each.
    """

    def __init__(
        self,
        k: GpuBuilder,
        operands: ScanOperands,
        part: BlockSlice,
        head: Head,
        held: RegisterState,
        stream: TokenStream,
        dots: Array,
    ) -> None:
        self._k = k
        self._operands = operands
        self._rule = operands.rule
        self._part = part
        self._head = head
        self._held = held
        self._stream = stream
        self._dots = dots  # [token][thread][column], with a spare thread so that the tokens' banks differ
        self._stack = StateStack(k, held.registers)

    def own_columns(self, staged: Array) -> list[Expr]:
        return self._held.load_along_columns(staged, 0 - self._part.column)

    def factors(self, group: TokenGroup) -> _Factors:
        k = self._k
        token = self._stream.token(group.first + tirx.min(k.lane & (GROUP - 1), group.size - 1))
        gates = self._head.gates(token)
        if not isinstance(self._rule, DeltaRule):
            return _Factors(gates.decay, gates.gain, None, None)
        key: Number = 1.0
        query: Number = 1.0
        if is_normalized(self._rule):
            key = inverse_length(k, self._sum_of_squares(token["key"]))
            query = inverse_length(k, self._sum_of_squares(token["query"]))
        scale = k.register(query * query_scale(self._rule), "float32").value
        return _Factors(gates.decay, k.let(gates.gain * key), k.let(gates.decay * key), scale)

    def advance(self, group: TokenGroup, factors: _Factors, index: Expr) -> None:
        k = self._k
        held = self._held
        token = self._stream.token(group.first + index)
        heights = k.shuffle(group.heights, index)
        decay = k.shuffle(factors.decay, index)
        gain = k.shuffle(factors.gain, index)
        recall = None if factors.recall is None else k.shuffle(factors.recall * -1.0, index)
        values = self.own_columns(token["value"])
        key = held.load_along_d_state(token["key"])
        self._stack.visit(old=k.let(heights & (MAX_DEPTH - 1)), new=k.let(tirx.truncdiv(heights, MAX_DEPTH)))
        query = held.load_along_d_state(token["query"])
        if recall is not None:
            known = [k.warp_reduce(dot, operator.add, held.partition.lanes) for dot in held.partial_dots(key)]
            values = [fma(dot, recall, value) for dot, value in zip(known, values, strict=True)]
        written = [k.let(value * gain) for value in values]
        held.add_outer(key, written, lambda column, index: decay)
        self._dots[index, k.thread, 0] = pack_vector(held.partial_dots(query))
        if recall is not None:
            k.warp_barrier()  # all lanes have read the value
            with k.when(held.is_needed, held.part < 1):
                token["value"][held.first_column - self._part.column] = pack_vector(written)

    def finish(self, group: TokenGroup, factors: _Factors) -> None:
        """Writes the group's outputs, and the records of its draft nodes."""
        k = self._k
        held = self._held
        lanes = held.partition.lanes
        for first in range(0, GROUP, lanes):
            index = k.let(first + held.part)
            own = [group.row, group.line, factors.decay, factors.gain]
            row, line, decay, gain = own if lanes == GROUP else [k.shuffle(each, index) for each in own]
            scale = factors.query if factors.query is None or lanes == GROUP else k.shuffle(factors.query, index)
            with k.when(held.is_needed, index < group.size):
                token = self._stream.token(group.first + index)
                values = self.own_columns(token["value"])
                gates = self.own_columns(token["gate"]) if "gate" in token else [None] * len(values)
                sums = [each if scale is None else each * scale for each in self._summed_dots(index)]
                outputs = [self._head.output(*each) for each in zip(sums, values, gates, strict=True)]
                self._operands.result[row, held.first_column] = pack_vector(outputs)
                with k.when(line >= 0):
                    record = linear_record(self._rule, self._operands.journal, line)
                    written = [value * gain for value in values] if factors.recall is None else values
                    record["value"][held.first_column] = pack_vector(written)
                    with k.when(equal(held.first_column, self._part.head * self._rule.width)):
                        record["decay"][self._part.head] = decay
        self._record_keys(group)

    def _summed_dots(self, index: Expr) -> list[Expr]:
        k = self._k
        partition = self._held.partition
        dots = self._dots.view(index, k.thread - self._held.part, shape=(partition.lanes, partition.columns))
        parts = [unpack_vector(k, dots.load((lane, 0), partition.columns)) for lane in range(partition.lanes)]
        return [sum_in_order(column) for column in zip(*parts, strict=True)]

    def _record_keys(self, group: TokenGroup) -> None:
        """The warps of all the blocks that share a key take the tokens in turn."""
        k = self._k
        rule = self._rule
        warps = k.thread_count // WARP
        blocks = rule.columns // key_heads(rule) // self._part.sizes["value"]
        words = 1 if rule.d_state % VECTOR else VECTOR
        own = tirx.truncmod(k.block_x, blocks) + k.warp * blocks
        for index in turns(k, own, group.size, warps * blocks, most=GROUP):
            line = k.shuffle(group.line, index)
            with k.when(line >= 0):
                key = self._stream.token(group.first + index)["key"]
                target = linear_record(rule, self._operands.journal, line)["key"]
                for start in warp_starts(k, rule.d_state, words):
                    target[self._part.starts["key"] + start] = key.load(start, words)

    def _sum_of_squares(self, vector: Array) -> Expr:
        """The lanes that have the same token divide its vector."""
        k = self._k
        sharing = WARP // GROUP
        sums = [tirx.const(0.0, "float32")] * VECTOR
        for turn in range(ceil_div(vector.extent(), sharing * VECTOR)):
            values = load_vector(k, vector, (tirx.truncdiv(k.lane, GROUP) + turn * sharing) * VECTOR)
            sums = [k.let(fma(value, value, total)) for value, total in zip(values, sums, strict=True)]
        total = k.let(sum_in_order(sums))
        for distance in range(GROUP.bit_length() - 1, WARP.bit_length() - 1):
            total = k.let(total + k.shuffle_xor(total, 1 << distance))
        return total
