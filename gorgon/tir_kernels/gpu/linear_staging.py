"""How a block of the linear scan brings its tokens into shared memory, ahead of the serial loop that needs them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from tvm import tirx

from gorgon.formats.state import MAX_DEPTH
from gorgon.support.arithmetic import round_up
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.expressions import Expr, Index
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.linear_recurrence import LinearRule, ScanOperands, gate_inputs, key_heads, linear_record
from gorgon.tir_kernels.gpu.vectors import VECTOR
from gorgon.tir_kernels.ops.recurrent import Visit
from gorgon.tir_kernels.portable.records import Arrays

GROUP = 8  # tokens that are fetched and finished together; two groups are in shared memory at once


class BlockSlice:
    """A block's part of each input: `span` columns of one head, that head's gates, and its key and query."""

    def __init__(self, k: GpuBuilder, rule: LinearRule, span: int) -> None:
        self.column = k.let(k.block_x * span)
        self.head = k.let(tirx.truncdiv(self.column, rule.width))
        key_start = k.let(tirx.truncdiv(self.column, rule.columns // key_heads(rule)) * rule.d_state)
        self.starts = {"value": self.column, "gate": self.column, "key": key_start, "query": key_start}
        self.starts |= dict.fromkeys(gate_inputs(rule), self.head)
        self.sizes = {"value": span, "gate": span, "key": rule.d_state, "query": rule.d_state}
        self.sizes |= dict.fromkeys(gate_inputs(rule), 1)

    def stride(self, name: str) -> int:
        """Returns the floats from one token's part to the next's: an odd number of vectors, so that banks differ."""
        return round_up(self.sizes[name], VECTOR) | VECTOR


class StagedBacklog:
    """Starts to fetch the block's part of a backlog into `memory`. Lane i holds the decay of record i."""

    _FIELDS = ("value", "key")

    def __init__(
        self, k: GpuBuilder, rule: LinearRule, part: BlockSlice, records: Array, length: Expr, memory: Array
    ) -> None:
        self._k = k
        self._length = length
        self._staged = {}
        start = 0
        for name in self._FIELDS:
            self._staged[name] = memory.view(start, shape=(MAX_DEPTH, part.stride(name)))
            start += MAX_DEPTH * part.stride(name)
        for index in turns(k, k.warp, length, k.thread_count // WARP, most=MAX_DEPTH):
            record = linear_record(rule, records, index)
            for name, staged in self._staged.items():
                source = record[name].view(part.starts[name], shape=(part.sizes[name],))
                _warp_fetch(k, staged.view(index), source, aligned=True)
        k.commit_copies()
        decay = linear_record(rule, records, k.lane)["decay"][part.head]
        self._decays = k.let(tirx.if_then_else(k.lane < length, decay, 0.0))

    @classmethod
    def size(cls, part: BlockSlice) -> int:
        """Returns the floats of shared memory that it needs."""
        return MAX_DEPTH * sum(map(part.stride, cls._FIELDS))

    @contextmanager
    def each_record(self) -> Iterator[tuple[Expr, Arrays]]:
        """Loops over the records, and yields each one's decay and its other fields. The copies must have arrived."""
        k = self._k
        with k.loop(self._length) as index:
            yield k.shuffle(self._decays, index), {name: each.view(index) for name, each in self._staged.items()}


@dataclass(frozen=True)
class TokenGroup:
    """Consecutive tokens of a walk. Lane i has the last three fields of token i % GROUP, or else of the last."""

    first: Expr  # the index of its first token in the walk
    size: Expr
    row: Expr
    line: Expr  # in the journal, or -1
    heights: Expr  # on the stack: the parent's + MAX_DEPTH * the node's


@dataclass(frozen=True)
class SequenceWalk:
    """One sequence's rows in the order of the scan: its chain up to the root, and then its tree depth first."""

    root: Expr
    chain: Expr  # the number of rows up to the root, that included
    count: Expr  # of all rows


class TokenStream:
    """Double-buffers a walk's inputs in shared memory. Making one reads only the plan of the walk."""

    def __init__(self, k: GpuBuilder, operands: ScanOperands, part: BlockSlice, walk: SequenceWalk) -> None:
        self._k = k
        self._operands = operands
        self._part = part
        self._walk = walk
        self._staged = {name: k.shared("float32", 2 * GROUP, part.stride(name)) for name in operands.inputs}
        self._next_row = k.register(0)
        self._next_line = k.register(0)
        self._next_heights = k.register(0)
        self._warps = k.thread_count // WARP
        self._own_rows = [k.register(0) for _ in range(0, GROUP, self._warps)]  # that this warp fetches next
        self._look_up(0)

    def start(self) -> None:
        """Starts to fetch the first group, as one group of copies."""
        self._fetch(0)

    @contextmanager
    def each_group(self) -> Iterator[TokenGroup]:
        """Loops over the groups. Each has arrived, as have all earlier copies, and the next one is on its way."""
        k = self._k
        count = self._walk.count
        with k.loop(0, count, GROUP) as first:
            size = k.let(tirx.min(count - first, GROUP))
            group = TokenGroup(first, size, self._next_row.value, self._next_line.value, self._next_heights.value)
            k.await_copies()
            k.barrier()
            with k.when(first + GROUP < count):
                self._look_up(first + GROUP)
                self._fetch(k.let(first + GROUP))
            yield group

    def token(self, index: Expr) -> Arrays:
        """Returns the staged inputs of the walk's token of that index."""
        place = self._k.let(index & (2 * GROUP - 1))
        return {name: each.view(place, shape=(self._part.sizes[name],)) for name, each in self._staged.items()}

    def _look_up(self, first: Index) -> None:
        """Each lane finds one token of a group in the plan of the walk."""
        k = self._k
        walk = self._walk
        lane_token = tirx.min(first + (k.lane & (GROUP - 1)), walk.count - 1)
        turn = k.let(lane_token + 1 - walk.chain)  # 0 at the root, and negative before it
        self._next_row.value = walk.root + turn
        self._next_line.value = -1
        self._next_heights.value = 0
        with k.when(turn > 0):
            node, old, new = (k.let(self._operands.visits[walk.root + turn, field]) for field in Visit)
            self._next_row.value = walk.root + node
            self._next_line.value = self._operands.lines[walk.root + 1] + node - 1  # a tree's lines are consecutive
            self._next_heights.value = old + new * MAX_DEPTH
        for index, row in enumerate(self._own_rows):
            row.value = k.shuffle(self._next_row.value, k.warp + index * self._warps)

    def _fetch(self, first: Index) -> None:
        """The warps take the tokens that were looked up in turn."""
        k = self._k
        part = self._part
        size = k.let(tirx.min(self._walk.count - first, GROUP))
        for turn, index in enumerate(turns(k, k.warp, size, self._warps, most=GROUP)):
            row = self._own_rows[turn].value
            for name, target in self.token(first + index).items():
                source = self._operands.row(name, row, part.starts[name], part.sizes[name])
                _warp_fetch(k, target, source, self._operands.is_aligned(name))
        k.commit_copies()


def _warp_fetch(k: GpuBuilder, target: Array, source: Array, aligned: bool) -> None:
    """One warp starts to copy all of `source`, by vectors if it can."""
    words = VECTOR if aligned and source.extent() % VECTOR == 0 else 1
    for start in warp_starts(k, source.extent(), words):
        k.copy_async(target, source, start, words)


def turns(k: GpuBuilder, start: Expr, stop: Index, step: int, most: int) -> Iterator[Expr]:
    """Unrolls a loop that covers at most `most` indices. A compiler's own unrolling would delay its first turn."""
    with ExitStack() as branches:
        for first in range(0, most, step):
            index = k.let(start + first)
            branches.enter_context(k.when(index < stop))
            yield index


def warp_starts(k: GpuBuilder, size: int, words: int) -> Iterator[Expr]:
    """Yields the starts of this lane's runs of that many words, where one warp covers `size` of them."""
    for first in range(0, size, WARP * words):
        start = k.let(k.lane * words + first)
        with k.when(first + WARP * words <= size or start < size):
            yield start
