"""A recurrent state in registers, where it stays for all of a step's tokens. In memory it is [column][d_state].

A few neighbouring lanes share a few columns, and each holds a part of d_state of all of them. A token's key and
query are then loaded once for those columns, and a dot product over d_state takes a few shuffles.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from gorgon.formats.state import PAGE
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, Index, equal, select, vector_type
from gorgon.tir_kernels.dsl.maths import fma
from gorgon.tir_kernels.gpu.builder import GpuBuilder
from gorgon.tir_kernels.gpu.limits import WARP
from gorgon.tir_kernels.gpu.maths import sum_in_order
from gorgon.tir_kernels.gpu.vectors import VECTOR, pack_vector, unpack_vector
from gorgon.tir_kernels.ops.rules import Rule

_USUAL_LANES = 8  # that share columns, whose vectors then fill a cache line
_D_STATE_PER_LANE = 16  # a deeper state gets more lanes, so that a lane holds about this much of each column
_DOT_CHAINS = 2  # independent sums in a lane's part of a dot product, whose latencies overlap
_STACK_HEIGHT = PAGE.bit_length() - 1  # the walk over a tree of PAGE nodes needs no more


class StatePartition:
    """How a rule's state is divided among threads. No sum's order depends on `most_columns`."""

    def __init__(self, rule: Rule, most_columns: int = VECTOR) -> None:
        self.rule = rule
        self.vector = math.gcd(rule.d_state, VECTOR)  # consecutive elements of a column that a lane holds
        wanted = max(min(rule.d_state // self.vector, _USUAL_LANES), rule.d_state // _D_STATE_PER_LANE)
        self.lanes = min(1 << (wanted.bit_length() - 1), WARP)  # that share columns; a power of two
        self.columns = math.gcd(rule.width, most_columns, self.lanes)  # that those lanes share, all of one head
        self.vectors = ceil_div(rule.d_state, self.lanes * self.vector)  # of each column, in each lane

    def threads(self, columns: int) -> int:
        """Returns how many threads hold that many columns."""
        return columns // self.columns * self.lanes


class RegisterState:
    """Thread number `thread`'s part of `count` columns from `start` on, which begins as zeros.

    Threads past the last one that is needed repeat its work, so that they can join the shuffles, and write nothing.
    """

    def __init__(self, k: GpuBuilder, partition: StatePartition, thread: Expr, start: Index, count: int) -> None:
        threads = partition.threads(count)
        self._k = k
        self._rule = partition.rule
        self.partition = partition
        self.is_needed = k.let(thread < threads)
        self.part = k.let(k.lane & (partition.lanes - 1))  # this lane's index among those that share its columns
        lane_group = tirx.truncdiv(tirx.min(thread, threads - 1), partition.lanes)
        self.first_column = k.let(start + lane_group * partition.columns)
        self.output_column = k.let(self.first_column + (self.part & (partition.columns - 1)))
        self.writes_output = k.let(tirx.all(self.is_needed, self.part < partition.columns))
        self._vector_starts = [
            k.let((self.part + index * partition.lanes) * partition.vector) for index in range(partition.vectors)
        ]
        self.state_indices = [first + offset for first in self._vector_starts for offset in range(partition.vector)]
        self._columns = []
        for _ in range(partition.columns):
            state = [k.register(0.0, "float32") for _ in self.state_indices]
            self._columns.append(state)

    @property
    def registers(self) -> list[Register]:
        return [register for column in self._columns for register in column]

    def load(self, state: Array) -> None:
        for column, registers in enumerate(self._columns):
            values = self.load_along_d_state(self._column_of(state, column))
            for register, value in zip(registers, values, strict=True):
                register.value = value

    def store(self, state: Array) -> None:
        vector = self.partition.vector
        for column, registers in enumerate(self._columns):
            target = self._column_of(state, column)
            for index, start in enumerate(self._vector_starts):
                with self._k.when(self.is_needed, self._within_d_state(index)):
                    held = registers[index * vector : (index + 1) * vector]
                    target[start] = pack_vector([register.value for register in held])

    def load_along_d_state(self, source: Array, start: Index = 0) -> list[Expr]:
        """Returns this lane's part of an aligned vector, such as a key, that begins at `start`. Zeros pad its end."""
        k = self._k
        values = []
        for index, first in enumerate(self._vector_starts):
            vector = k.register(0.0, vector_type("float32", self.partition.vector))
            with k.when(self._within_d_state(index)):
                vector.value = source.load(start + first, self.partition.vector)
            values += unpack_vector(k, vector.value)
        return values

    def load_along_columns(self, source: Array, start: Index = 0) -> list[Expr]:
        """Returns this lane's columns of an aligned vector, such as a value, whose column 0 would lie at `start`."""
        return unpack_vector(self._k, source.load(self.first_column + start, self.partition.columns))

    def add_outer(self, key: list[Expr], values: list[Expr], decay: Callable[[int, int], Expr] | None = None) -> None:
        """S = S * decay + outer(key, values). `decay` takes indices into this lane's columns and its state indices."""
        for column, (registers, value) in enumerate(zip(self._columns, values, strict=True)):
            for index, (register, factor) in enumerate(zip(registers, key, strict=True)):
                register.value = fma(value, factor, register.live * decay(column, index) if decay else register.live)

    def partial_dots(self, vector: list[Expr]) -> list[Expr]:
        """Returns this lane's part of vector @ S, for each of its columns."""
        dots = []
        for registers in self._columns:
            sums: list[Expr] = []
            for register, factor in zip(registers, vector, strict=True):
                if len(sums) < _DOT_CHAINS:
                    sums.append(register.live * factor)
                else:
                    sums.append(fma(register.live, factor, sums.pop(0)))
            dots.append(self._k.let(sum_in_order(sums)))
        return dots

    def output_dot(self, vector: list[Expr]) -> Expr:
        """Returns all of vector @ S for `output_column`.

        This is a reduce-scatter: in each round a lane hands half of its columns to its partner and sums the other half,
        which takes fewer shuffles than a reduction for each column.
        """
        k = self._k
        dots = self.partial_dots(vector)
        distance = 1
        while distance < self.partition.lanes:
            keeps_odd = k.let((self.part & distance) > 0)
            pairs = list(zip(dots[::2], dots[1::2] or dots, strict=True))  # the last column left pairs with itself
            dots = []
            for even, odd in pairs:
                received = k.shuffle_xor(k.let(select(keeps_odd, even, odd)), distance)
                dot = k.let(select(keeps_odd, odd, even) + received)
                dots.append(dot)
            distance *= 2
        return dots[0]

    def _column_of(self, state: Array, column: int) -> Array:
        return state.reshape(self._rule.columns, self._rule.d_state).view(self.first_column + column)

    def _within_d_state(self, index: int) -> Condition:
        """Returns whether the state has this lane's vector of that index."""
        all_lanes_end = (index + 1) * self.partition.lanes * self.partition.vector
        return True if all_lanes_end <= self._rule.d_state else self._vector_starts[index] < self._rule.d_state


class StateStack:
    """The stack of a depth-first walk over a tree. The registers are its top, and the rest is the thread's memory."""

    def __init__(self, k: GpuBuilder, registers: Sequence[Register]) -> None:
        self._k = k
        self._registers = registers
        self._saved = k.scratch("float32", _STACK_HEIGHT, len(registers))
        self._height = k.register(0)

    def visit(self, old: Expr, new: Expr) -> None:
        """Gives the registers the parent's state, and saves it if a sibling still needs it. `Visit` has the heights."""
        k = self._k
        keeps_parent = k.let(equal(self._height.value, old))
        with k.when(tirx.Not(tirx.all(keeps_parent, equal(new, old)))):  # a chain takes only this one branch
            parent = self._saved.view(old)
            with k.when(keeps_parent):
                for index, register in enumerate(self._registers):
                    parent[index] = register.live
            with k.otherwise():
                for index, register in enumerate(self._registers):
                    register.value = parent[index]
            self._height.value = new
