"""How a block of Mamba-2's scan brings its tokens into shared memory, ahead of the serial loop that needs them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index, equal, select
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.vectors import VECTOR
from gorgon.tir_kernels.ops.recurrent import StateUpdate, Visit
from gorgon.tir_kernels.ops.rules import SelectiveUpdate
from gorgon.tir_kernels.portable.records import Arrays, record_at

_CHUNK = 8  # tokens that are fetched together; two chunks are in shared memory at once


class BlockSlice:
    """A block's part of each input: `span` columns of one head, that head's dt, and the B and C of its group."""

    def __init__(self, k: GpuBuilder, rule: SelectiveUpdate, span: int) -> None:
        self._k = k
        self._rule = rule
        self._group_columns = rule.columns // rule.groups
        self.column = k.let(k.block_x * span)
        self.head = k.let(tirx.truncdiv(self.column, rule.width))
        group_start = k.let(tirx.truncdiv(self.column, self._group_columns) * rule.d_state)
        self.starts = {"x": self.column, "z": self.column, "B": group_start, "C": group_start, "dt": self.head}
        self.sizes = {"x": span, "z": span, "B": rule.d_state, "C": rule.d_state, "dt": 1}

    def allocate(self, names: Iterable[str], tokens: int) -> Arrays:
        """Returns shared memory for the block's part of those inputs, each as [token][element]."""
        return {name: self._k.shared("float32", tokens, round_up(self.sizes[name], VECTOR)) for name in names}

    def write_record(self, record: Arrays, token: Arrays, step: Expr, decay: Expr) -> None:
        """One warp writes the block's part of a token's record. What several blocks share, the first of them writes."""
        k = self._k
        _warp_copy(k, record["x"], self.column, token["x"], self.sizes["x"])
        with k.when(equal(self.column % self._group_columns, 0)):
            _warp_copy(k, record["B"], self.starts["B"], token["B"], self.sizes["B"])
        with k.when(equal(self.column, self.head * self._rule.width), k.lane < 1):
            record["step"][self.head] = step
            record["decay"][self.head] = decay


class StagedBacklog:
    """Starts to fetch the block's part of a backlog. Lane i holds the time step and the decay of record i."""

    def __init__(self, k: GpuBuilder, rule: SelectiveUpdate, part: BlockSlice, records: Array, length: Expr) -> None:
        self._k = k
        self._length = length
        self._staged = part.allocate(("x", "B"), MAX_DEPTH)
        with k.loop(k.warp, length, k.thread_count // WARP) as index:
            record = record_at(rule, records, index)
            for name, staged in self._staged.items():
                target = staged.view(index)
                source = record[name].view(part.starts[name], shape=(part.sizes[name],))
                _warp_fetch(k, target, source, aligned=True)
        lane_record = record_at(rule, records, k.lane & (MAX_DEPTH - 1))
        self._steps = k.let(tirx.if_then_else(k.lane < length, lane_record["step"][part.head], 0.0))
        self._decays = k.let(tirx.if_then_else(k.lane < length, lane_record["decay"][part.head], 0.0))

    @contextmanager
    def each_record(self) -> Iterator[tuple[Expr, Expr, Arrays]]:
        """Loops over the records, and yields each one's time step, decay and inputs. The copies must have arrived."""
        k = self._k
        with k.loop(self._length) as index:
            step = k.shuffle(self._steps, index)
            decay = k.shuffle(self._decays, index)
            yield step, decay, {name: staged.view(index) for name, staged in self._staged.items()}


@dataclass(frozen=True)
class TokenChunk:
    """Consecutive tokens of a walk. Lane i has the last three fields of the chunk's token i."""

    first: Expr  # the index of its first token in the walk
    size: Expr
    row: Expr
    line: Expr  # in the journal, or -1
    heights: Expr  # on the stack: the parent's + MAX_DEPTH * the node's


@dataclass(frozen=True)
class SequenceWalk:
    """One sequence's rows in the order of the scan: its chain up to the root, and then its tree depth first."""

    visits: Array
    lines: Array
    root: Expr
    chain: Expr  # the number of rows up to the root, that included
    count: Expr  # of all rows


class TokenStream:
    """Double-buffers a walk's inputs in shared memory. Making one starts to fetch the first chunk."""

    def __init__(self, k: GpuBuilder, op: StateUpdate, inputs: Arrays, part: BlockSlice, walk: SequenceWalk) -> None:
        self._k = k
        self._slices = op.input_slices
        self._inputs = inputs
        self._part = part
        self._walk = walk
        self._staged = part.allocate(inputs, 2 * _CHUNK)
        self._next_row = k.register(0)
        self._next_line = k.register(0)
        self._next_heights = k.register(0)
        self._fetch(0)

    @contextmanager
    def each_chunk(self) -> Iterator[TokenChunk]:
        """Loops over the chunks. Each has arrived, as have all earlier copies, and the next one is on its way."""
        k = self._k
        count = self._walk.count
        with k.loop(0, count, _CHUNK) as first:
            row = self._next_row.value
            line = self._next_line.value
            heights = self._next_heights.value
            k.await_copies()
            k.barrier()
            with k.when(first + _CHUNK < count):
                self._fetch(k.let(first + _CHUNK))
            size = k.let(tirx.min(count - first, _CHUNK))
            yield TokenChunk(first, size, row, line, heights)

    def token(self, index: Expr) -> Arrays:
        """Returns the staged inputs of the walk's token of that index."""
        return {name: staged.view(index & (2 * _CHUNK - 1)) for name, staged in self._staged.items()}

    def _fetch(self, first: Index) -> None:
        """Each lane looks one token up in the plan of the walk, and then the warps take the tokens in turn."""
        k = self._k
        walk = self._walk
        lane_token = tirx.max(tirx.min(first + (k.lane & (_CHUNK - 1)), walk.count - 1), 0)
        turn = k.let(lane_token + 1 - walk.chain)  # 0 at the root, and negative before it
        node, old, new = (
            k.let(tirx.if_then_else(turn > 0, walk.visits[walk.root + turn, field], 0)) for field in Visit
        )
        row = k.let(walk.root + select(turn > 0, node, turn))
        self._next_row.value = row
        self._next_line.value = tirx.if_then_else(turn > 0, walk.lines[row], -1)
        self._next_heights.value = old + new * MAX_DEPTH
        with k.loop(k.warp, tirx.min(walk.count - first, _CHUNK), k.thread_count // WARP) as index:
            fetched_row = k.shuffle(row, index)
            for name, target in self.token(first + index).items():
                columns = self._slices[name]
                start = columns.start + self._part.starts[name]
                source = self._inputs[name].view(fetched_row, start, shape=(self._part.sizes[name],))
                _warp_fetch(k, target, source, aligned=math.gcd(columns.start, columns.tensor_width) % VECTOR == 0)
        k.commit_copies()


def _warp_fetch(k: GpuBuilder, target: Array, source: Array, aligned: bool) -> None:
    """One warp starts to copy all of `source`, by vectors if it can."""
    size = source.extent()
    words = VECTOR if aligned and size % VECTOR == 0 else 1
    for first in range(0, size, WARP * words):
        start = k.let(k.lane * words + first)
        with k.when(start < size):
            k.copy_async(target, source, start, words)


def _warp_copy(k: GpuBuilder, target: Array, start: Expr, source: Array, size: int) -> None:
    """One warp copies that many floats to `start` of the target."""
    for first in range(0, size, WARP):
        with k.when(k.lane + first < size):
            target[start + k.lane + first] = source[k.lane + first]
