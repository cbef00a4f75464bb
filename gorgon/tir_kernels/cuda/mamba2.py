"""Mamba-2's state update, which reads and writes a state once per step however many tokens the step has.

Commit does not touch the state. It leaves the accepted nodes' records beside it as a backlog, which the next scan
applies first. A head has one decay, so the registers hold the state divided by the decays so far, and a token costs
one multiply-add to enter and one to read out.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH
from gorgon.support.arithmetic import ceil_div, round_up
from gorgon.tir_kernels.cuda import ptx
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder, block_size
from gorgon.tir_kernels.cuda.held_state import HeldState, Share, Stack
from gorgon.tir_kernels.cuda.scalars import exp, silu
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, bits, equal, select
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.dsl.vector import LANES
from gorgon.tir_kernels.ops.base import UNITS
from gorgon.tir_kernels.ops.recurrent import CommitState, StateUpdate, Visit
from gorgon.tir_kernels.ops.rules import SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays, declare_weights, record_at, time_step

_THREADS = 128
_CHUNK = 8  # tokens that are fetched together
_COPIERS = 3  # blocks that share the records of a backlog
_LEAST_SCALE = 1e-9

_Inputs: TypeAlias = Mapping[str, tuple[Array, int]]  # the tensor that holds each, and its first column there


def unit_size(rule: SelectiveUpdate) -> int:
    """The state, the length of the backlog, and its records."""
    return round_up(rule.columns * rule.depth, LANES) + LANES + MAX_DEPTH * rule.update_size


class _Unit:
    def __init__(self, units: Array, s: State, rule: SelectiveUpdate, entry: Expr) -> None:
        number, end = s.state_table[s.batch_slot[entry]], round_up(rule.columns * rule.depth, LANES)
        self.state = units.view(number)
        self.length, self.backlog = (
            self.state.view(end, shape=(1,)),
            self.state.view(end + LANES, shape=(MAX_DEPTH, rule.update_size)),
        )


def _memory(k: GpuBuilder, rule: SelectiveUpdate) -> tuple[Array, Array]:
    units = k.tensor("states", "float32", (UNITS, unit_size(rule)))
    return units, k.tensor("journal", "float32", (k.capacity.most_outputs, rule.update_size))


class _ScaledState:
    def __init__(self, k: GpuBuilder, held: HeldState, column: Expr) -> None:
        self._k, self.held, self._column, self.scale = k, held, column, k.register(1.0, "float32")

    def advance(self, step: Expr, decay: Expr, token: Arrays) -> None:
        k, key, values = self._k, self.held.by_level(token["B"]), self.held.by_column(token["x"], self._column)
        self.scale.value = self.scale.value * decay
        with k.when(self.scale.value < _LEAST_SCALE):
            self.normalize()
        factor = k.let(step * ptx.reciprocal(k, self.scale.value)[0])
        self.held.add_outer(key, [k.let(value * factor) for value in values])

    def normalize(self) -> None:
        scale = self.scale.value
        for register in self.held.registers:
            register.value = register.value * scale
        self.scale.value = 1.0


def _fetch(k: GpuBuilder, target: Array, source: Array, size: int, aligned: bool) -> None:
    """A warp copies that many floats in the background."""
    run = 4 if aligned and size % 4 == 0 else 1
    for first in range(0, size, WARP * run):
        at = k.let(k.lane * run + first)
        with k.when(at < size):
            if run > 1:
                k.copy_async(target.address(at), source.address(at))
            else:
                ptx.copy_word_async(k, target.address(at), source.address(at))


def _keep(k: GpuBuilder, target: Array, start: Expr, source: Array, size: int) -> None:
    """A warp copies that many floats to `start` of the target."""
    for first in range(0, size, WARP):
        with k.when(k.lane + first < size):
            target[start + k.lane + first] = source[k.lane + first]


class _Slice:
    """A block's part of each input: `span` columns of one head, and the key and query of that head's group."""

    def __init__(self, k: GpuBuilder, rule: SelectiveUpdate, span: int) -> None:
        self._k, self._rule, self._group_columns = k, rule, rule.columns // rule.groups
        self.column = k.let(k.block[0] * span)
        self.head = k.let(tirx.truncdiv(self.column, rule.width))
        group = k.let(tirx.truncdiv(self.column, self._group_columns) * rule.depth)
        self.starts = {"x": self.column, "z": self.column, "B": group, "C": group, "dt": self.head}
        self.sizes = {"x": span, "z": span, "B": rule.depth, "C": rule.depth, "dt": 1}

    def room(self, names: Iterable[str], tokens: int) -> Arrays:
        return {name: self._k.shared("float32", tokens, round_up(self.sizes[name], 4)) for name in names}

    def write_record(self, record: Arrays, token: Arrays, step: Expr, decay: Expr) -> None:
        """By one warp. What several blocks share, the first of them writes."""
        k = self._k
        _keep(k, record["x"], self.column, token["x"], self.sizes["x"])
        with k.when(equal(self.column % self._group_columns, 0)):
            _keep(k, record["B"], self.starts["B"], token["B"], self.sizes["B"])
        with k.when(equal(self.column, self.head * self._rule.width), k.lane < 1):
            record["step"][self.head], record["decay"][self.head] = step, decay


class _Backlog:
    """Starts to fetch the block's part of it."""

    def __init__(self, k: GpuBuilder, rule: SelectiveUpdate, part: _Slice, records: Array, length: Expr) -> None:
        self._k, self._part, self._length, self._room = k, part, length, part.room(("x", "B"), MAX_DEPTH)
        with k.loop(k.warp, length, k.thread_count // WARP) as index:
            record = record_at(rule, records, index)
            for name, room in self._room.items():
                _fetch(k, room.view(index), record[name].view(part.starts[name], shape=(1,)), part.sizes[name], True)
        own = record_at(rule, records, k.lane & (MAX_DEPTH - 1))
        self._factors = [
            k.let(tirx.if_then_else(k.lane < length, own[name][part.head], 0.0)) for name in ("step", "decay")
        ]

    def apply(self, state: _ScaledState) -> None:
        with self._k.loop(self._length) as index:
            step, decay = (self._k.from_lane(each, index) for each in self._factors)
            state.advance(step, decay, {name: room.view(index) for name, room in self._room.items()})


class _Turns:
    """A sequence's rows in the order of the walk, fetched a chunk ahead. Lane i knows of the chunk's row i."""

    def __init__(
        self,
        k: GpuBuilder,
        part: _Slice,
        inputs: _Inputs,
        plan: tuple[Array, Array],
        root: Expr,
        chain: Expr,
        count: Expr,
    ) -> None:
        self._k, self._part, self._inputs, self._plan = k, part, inputs, plan
        self._root, self._chain, self._count, self._room = root, chain, count, part.room(inputs, 2 * _CHUNK)
        self._upcoming = [k.register(0) for _ in range(3)]
        self._fetch(0)

    @contextmanager
    def chunks(self) -> Iterator[tuple[Expr, Expr]]:
        """Yields the first turn and the number. Each lane then has its `row`, journal `line` and stack `heights`."""
        k = self._k
        with k.loop(0, self._count, _CHUNK) as first:
            self.row, self.line, self.heights = (each.value for each in self._upcoming)
            ptx.await_copies(0)(k)
            k.barrier()
            with k.when(first + _CHUNK < self._count):
                self._fetch(k.let(first + _CHUNK))
            yield first, k.let(tirx.min(self._count - first, _CHUNK))

    def token(self, turn: Expr) -> Arrays:
        return {name: room.view(turn & (2 * _CHUNK - 1)) for name, room in self._room.items()}

    def _fetch(self, first: Expr) -> None:
        k, part, (visits, lines) = self._k, self._part, self._plan
        turn = k.let(tirx.max(tirx.min(first + (k.lane & (_CHUNK - 1)), self._count - 1), 0) + 1 - self._chain)
        node, old, new = (k.let(tirx.if_then_else(turn > 0, visits[self._root + turn, field], 0)) for field in Visit)
        row = k.let(self._root + select(turn > 0, node, turn))
        planned = row, tirx.if_then_else(turn > 0, lines[row], -1), old + new * MAX_DEPTH
        for register, value in zip(self._upcoming, planned, strict=True):
            register.value = value
        with k.loop(k.warp, tirx.min(self._count - first, _CHUNK), k.thread_count // WARP) as index:
            own = k.from_lane(row, index)
            for name, target in self.token(first + index).items():
                holder, start = self._inputs[name]
                source = holder.view(own, start + part.starts[name], shape=(1,))
                _fetch(k, target, source, part.sizes[name], math.gcd(start, holder.shape[1], 4) == 4)
        ptx.commit_copies(k)


def state_update(k: GpuBuilder, op: StateUpdate) -> None:
    """A block takes some columns of one head of one sequence."""
    rule = op.rule
    placements = [(each.start, each.tensor_width) for each in op.slices]
    s, sequences, _, share = k.state, k.scalar("sequences"), k.scalar("rows"), Share(rule)
    places = zip(rule.inputs, placements, strict=True)
    inputs = {name: (k.tensor(name, "float32", ("rows", width)), start) for name, (start, width) in places}
    weights, plan, (units, journal) = (
        declare_weights(k, rule),
        (k.operand("visits"), k.operand("lines")),
        _memory(k, rule),
    )
    result = k.tensor("result", "float32", ("rows", rule.columns), output=True)
    spans = range(share.columns, rule.width + 1, share.columns)
    span = max(size for size in spans if rule.width % size == 0 and share.threads(size) <= _THREADS)
    blocks, threads = rule.columns // span, block_size(share.threads(span))

    with k.launch(lambda sequences: (blocks, sequences), threads, waits=False, resident=4):
        # The launch before this one writes only its inputs or the plan, so the rest is fetched early.
        entry, part = k.let(tirx.min(k.block[1], sequences - 1)), _Slice(k, rule, span)
        unit, held = _Unit(units, s, rule, entry), HeldState(k, rule, k.thread, part.column, span)
        state, chain, root = _ScaledState(k, held, part.column), k.let(s.batch_chain[entry]), k.let(s.root_row[entry])
        count, owed = k.let(select(k.block[1] < sequences, chain + s.tree_size[entry] - 1, 0)), k.register(0)
        rate, bias, skip = (
            k.let(weights[name][part.head]) if name in weights else 0.0 for name in ("A", "dt_bias", "D")
        )
        with k.when(s.batch_start[entry] > 0, count > 0):
            owed.value = bits(unit.length[0], "int32")
            held.load(unit.state)
        backlog, stack = _Backlog(k, rule, part, unit.backlog, owed.value), Stack(k, [*held.registers, state.scale])
        k.await_inputs()

        turns = _Turns(k, part, inputs, plan, root, chain, count)
        with turns.chunks() as (first, size):
            with k.when(first < 1):
                backlog.apply(state)
            steps = time_step(k, rule, turns.token(first + tirx.min(k.lane, size - 1))["dt"][0] + bias)
            decays = exp(k, steps * rate)
            with k.loop(k.warp, size, threads // WARP) as index:
                line, step, decay = (k.from_lane(each, index) for each in (turns.line, steps, decays))
                with k.when(line >= 0):
                    part.write_record(record_at(rule, journal, line), turns.token(first + index), step, decay)
            with k.loop(size) as index:
                row, heights, step, decay = (
                    k.from_lane(each, index) for each in (turns.row, turns.heights, steps, decays)
                )
                token, own = turns.token(first + index), held.column - part.column
                with k.when(row > root):
                    stack.visit(k.let(heights % MAX_DEPTH), k.let(heights // MAX_DEPTH))
                state.advance(step, decay, token)
                y = held.own_dot(held.by_level(token["C"])) * state.scale.value + token["x"][own] * skip
                y = k.let(y * silu(k, token["z"][own]) if rule.gated else y)
                with k.when(held.writes):
                    result[row, held.column] = y
                with k.when(equal(row, root)):
                    state.normalize()
                    held.store(unit.state)


def commit_state(k: GpuBuilder, op: CommitState) -> None:
    """Replaces each unit's backlog, which the scan has just applied."""
    rule = op.rule
    s, sequences, blocks = k.state, k.scalar("sequences"), ceil_div(rule.update_size, 4 * _THREADS)
    lines, (units, journal) = k.operand("lines"), _memory(k, rule)
    with k.launch(lambda sequences: (blocks, sequences, _COPIERS), _THREADS):
        entry, start = k.block[1], k.let((k.block[0] * _THREADS + k.thread) * 4)
        with k.when(entry < sequences, start < rule.update_size):
            unit, count = _Unit(units, s, rule, entry), k.let(tirx.max(s.accepted_count[entry] - 1, 0))
            with k.when(start < 1, k.block[2] < 1):
                unit.length[0] = bits(count, "float32")
            with k.loop(k.block[2], count, _COPIERS) as index:
                unit.backlog[index, start] = journal.load((lines[s.accepted_rows[entry, index + 1]], start), 4)
