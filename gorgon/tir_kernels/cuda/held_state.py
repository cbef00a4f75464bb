"""A recurrent state in registers. In memory it is [column][level].

A few lanes share a few columns, and each holds a run of levels of all of them. A token's key and query are then
loaded once for those columns, and its sums take a few shuffles.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from gorgon.formats.state import PAGE
from gorgon.support.arithmetic import ceil_div
from gorgon.tir_kernels.cuda.builder import WARP, GpuBuilder
from gorgon.tir_kernels.cuda.scalars import join, split
from gorgon.tir_kernels.dsl.arrays import Array, Register
from gorgon.tir_kernels.dsl.expressions import Expr, equal, select
from gorgon.tir_kernels.ops.rules import Rule

_LEVELS = 16  # of each column, that a lane holds if the state is deep


class Share:
    """How a state is divided among threads."""

    def __init__(self, rule: Rule) -> None:
        self.vector = math.gcd(rule.depth, 4)
        wanted = max(min(rule.depth // self.vector, 8), rule.depth // _LEVELS)
        self.lanes = min(1 << wanted.bit_length() - 1, WARP)
        self.columns = math.gcd(rule.width, 4, self.lanes)
        self.vectors = ceil_div(rule.depth, self.lanes * self.vector)

    def threads(self, columns: int) -> int:
        return columns // self.columns * self.lanes


class HeldState:
    """The `thread`th share of `count` columns from `start` on. Threads past the last repeat it, and write nothing."""

    def __init__(self, k: GpuBuilder, rule: Rule, thread: Expr, start: Expr, count: int) -> None:
        self._k, self._rule, self.share = k, rule, (share := Share(rule))
        self._real, self._part = k.let(thread < share.threads(count)), k.let(k.lane & (share.lanes - 1))
        self.first = k.let(
            start + tirx.truncdiv(tirx.min(thread, share.threads(count) - 1), share.lanes) * share.columns
        )
        self.column = k.let(self.first + (self._part & (share.columns - 1)))  # whose output this lane finishes
        self.writes = k.let(tirx.all(self._real, self._part < share.columns))
        self._starts = [k.let((self._part + index * share.lanes) * share.vector) for index in range(share.vectors)]
        self.levels = [start + offset for start in self._starts for offset in range(share.vector)]
        self._values = [[k.register(0.0, "float32") for _ in self.levels] for _ in range(share.columns)]

    @property
    def registers(self) -> list[Register]:
        return [register for registers in self._values for register in registers]

    def load(self, unit: Array) -> None:
        for column, registers in enumerate(self._values):
            for register, value in zip(registers, self.by_level(self._line(unit, column)), strict=True):
                register.value = value

    def store(self, unit: Array) -> None:
        k, vector = self._k, self.share.vector
        for column, registers in enumerate(self._values):
            line = self._line(unit, column)
            for index, start in enumerate(self._starts):
                with k.when(self._real, self._inside(index)):
                    line[start] = join([each.value for each in registers[index * vector : (index + 1) * vector]])

    def add_outer(self, key: list[Expr], values: list[Expr], decay: Callable[[int, int], Expr] | None = None) -> None:
        """`decay` takes the indices of one of the lane's columns and of one of its levels."""
        for column, (registers, value) in enumerate(zip(self._values, values, strict=True)):
            for level, (register, factor) in enumerate(zip(registers, key, strict=True)):
                register.value = (register.value * decay(column, level) if decay else register.value) + value * factor

    def dots(self, vector: list[Expr]) -> list[Expr]:
        """The lane's part of each column's."""
        dots = []
        for registers in self._values:
            total = registers[0].value * vector[0]
            for register, factor in zip(registers[1:], vector[1:], strict=True):
                total = self._k.let(register.value * factor + total)
            dots.append(self._k.let(total))
        return dots

    def own_dot(self, vector: list[Expr]) -> Expr:
        """That of the lane's own column, whole. Each exchange halves the columns that a lane still holds."""
        k, parts, distance = self._k, self.dots(vector), 1
        while distance < self.share.lanes:
            odd = k.let((self._part & distance) > 0)
            pairs = zip(parts[::2], parts[1::2] or parts, strict=True)
            parts = [k.let(select(odd, b, a) + k.exchange(k.let(select(odd, a, b)), distance)) for a, b in pairs]
            distance *= 2
        return parts[0]

    def by_level(self, line: Array, start: Expr = 0) -> list[Expr]:
        """The lane's levels of an aligned vector at `start`, with zeros past its end."""
        k, vector, values = self._k, self.share.vector, []
        for index, first in enumerate(self._starts):
            run = k.register(0.0, f"float32x{vector}" if vector > 1 else "float32")
            with k.when(self._inside(index)):
                run.value = line.load(start + first, vector)
            values += split(k, run.value, vector)
        return values

    def by_column(self, line: Array, start: Expr = 0) -> list[Expr]:
        """The lane's columns of an aligned vector whose first is column `start`."""
        return split(self._k, line.load(self.first - start, self.share.columns), self.share.columns)

    def _line(self, unit: Array, column: int) -> Array:
        return unit.view(0, shape=(self._rule.columns, self._rule.depth)).view(self.first + column)

    def _inside(self, index: int) -> Expr:
        whole = (index + 1) * self.share.lanes * self.share.vector <= self._rule.depth
        return True if whole else self._starts[index] < self._rule.depth


class Stack:
    """For a walk over a tree. The registers are its top, and the rest is the thread's local memory."""

    def __init__(self, k: GpuBuilder, registers: Sequence[Register]) -> None:
        self._k, self._registers = k, registers
        self._below, self._height = k.scratch("float32", PAGE.bit_length() - 1, len(registers)), k.register(0)

    def visit(self, old: Expr, new: Expr) -> None:
        """The registers get the parent's state, which is kept if a sibling still needs it."""
        k, room = self._k, self._below.view(old)
        with k.when(tirx.Not(equal(self._height.value, old))):
            for index, register in enumerate(self._registers):
                register.value = room[index]
        with k.otherwise(), k.when(new > old):
            for index, register in enumerate(self._registers):
                room[index] = register.value
        self._height.value = new
