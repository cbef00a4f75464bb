"""A small typed front end for writing scheduled TIR, with Python as the macro language.

Kernels come out flat, vectorised and unrolled, so no TVM pass has to simplify them. That keeps compilation fast, and it
leaves every floating-point operation in the order written, which batch invariance depends on.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, overload

import tvm
from tvm import tirx

from gorgon.formats.state import Capacity
from gorgon.tir_kernels.dsl.arrays import Array, Register, flat_buffer, widen
from gorgon.tir_kernels.dsl.expressions import Condition, Expr, Index, Number, cast, constant, dtype_of, lanes_of
from gorgon.tir_kernels.dsl.names import receiver_name
from gorgon.tir_kernels.dsl.state import State
from gorgon.tir_kernels.ops.base import UNITS, Dimension, Operator
from gorgon.tir_kernels.ops.cost_prior import DevicePrior

Access: TypeAlias = Literal["read", "update", "output"]
Combine: TypeAlias = Callable[[Expr, Expr], Expr]

_OPAQUE_PATTERN = 8  # TVM's kOpaque: no pass may fuse the function with another
KERNEL_ATTRIBUTES = {"tirx.is_scheduled": True, "op_pattern": _OPAQUE_PATTERN}


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str
    access: Access
    shape: tuple[Dimension, ...] | None  # None for a scalar; a name is that of a scalar, or "units"


@dataclass(frozen=True)
class Kernel:
    """A PrimFunc and its parameters: inputs first, then outputs, as `call_tir` passes them."""

    name: str
    function: Any
    parameters: tuple[Parameter, ...]


class Builder(ABC):
    """Collects one kernel's parameters and statements. Each back end has a subclass.

    A portable kernel is written as if one thread ran each task. On a GPU a whole thread block runs it in lockstep,
    with the same values in every thread; `thread_loop` and `all_reduce` mark what the threads may divide among them.
    """

    lanes = 1  # of the vectors that a thread computes with
    thread_count = 1  # that run one task together
    thread: Index = 0  # this one's index among them
    device_prior: DevicePrior  # what the planner assumes of the device until it has timed some steps

    def __init__(self, name: str, capacity: Capacity, operator: Operator | None = None) -> None:
        self.name = name
        self.capacity = capacity
        self._operator = operator
        self._parameters: dict[str, tuple[Parameter, Any]] = {}
        self._scalars: dict[str, Expr] = {}
        self._declarations: list[Any] = []
        self._scopes: list[list[Any]] = [[]]
        self._name_counts = Counter[str]()

    # Parameters

    def scalar(self, name: str) -> Expr:
        """Returns an int32 parameter: one of the step's sizes, or a scalar of the operator."""
        if name not in self._scalars:
            variable = tirx.Var(name, "int64")  # as Relax has its sizes
            self._parameters[name] = (Parameter(name, "int64", "read", None), variable)
            self._scalars[name] = self._scalar_value(name, variable)
        return self._scalars[name]

    def operand(self, name: str, dtype: str | None = None, shape: Sequence[Dimension] | None = None) -> Array:
        """Declares one of the operator's tensors. Only an opaque one, or a weight, may get another type or shape."""
        if self._operator is None:
            raise TypeError(f"{self.name} implements no operator, so it has no operand {name!r}")
        outputs = self._operator.outputs
        operand = {**self._operator.inputs, **outputs}[name]
        return self.tensor(name, dtype or operand.dtype, shape or operand.shape, output=name in outputs)

    def tensor(self, name: str, dtype: str, shape: Sequence[Dimension], output: bool = False) -> Array:
        """Declares a tensor parameter. One that is written but is no `output` is updated in place."""
        limits = self.capacity.limits
        dimensions = tuple(limits.get(size, size) if isinstance(size, str) else size for size in shape)
        return self.pointer(
            Parameter(name, dtype, "output" if output else "read", dimensions), map(self._extent, dimensions)
        )

    def pointer(self, parameter: Parameter, shape: Iterable[Index]) -> Array:
        """Declares a tensor parameter whose extents are any expressions."""
        name = parameter.name
        dtype = parameter.dtype
        extents = list(shape)
        pointer = tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))
        self._parameters[name] = (parameter, pointer)
        buffer = flat_buffer(name, dtype, cast(math.prod(map(widen, extents)), "int64"), "global")
        self._declarations.append(tirx.DeclBuffer(buffer, data=pointer))
        return Array(self, buffer, dtype, extents)

    @cached_property
    def state(self) -> State:
        """The loop's state. Each of its tensors becomes a parameter when it is first named."""
        return State(self)

    def _scalar_value(self, name: str, variable: Any) -> Expr:
        return cast(variable, "int32")

    def _extent(self, size: Dimension) -> Index:
        if size == UNITS:  # only the host knows their number, and no address depends on it
            return tirx.Var(UNITS, "int64")
        return self.scalar(size) if isinstance(size, str) else size

    # Values

    def scratch(self, dtype: str, *shape: int) -> Array:
        """Returns an uninitialised array that belongs to the current task."""
        buffer = flat_buffer(self._value_name(receiver_name()), dtype, math.prod(shape), "local")
        self.emit(tirx.AllocBuffer(buffer))
        return Array(self, buffer, dtype, shape)

    def register(self, initial: Number, dtype: str | None = None) -> Register:
        """Returns a mutable value, which by default has the type of `initial`."""
        if dtype is None:
            dtype = "int32" if isinstance(initial, int) else dtype_of(tvm.runtime.convert(initial))
        name = receiver_name()
        buffer = flat_buffer(self._value_name(name), dtype, 1, "local")
        self.emit(tirx.AllocBuffer(buffer))
        register = Register(self, buffer, dtype, name)
        register.value = initial
        return register

    @overload
    def let(self, value: Expr) -> Expr: ...
    @overload
    def let(self, value: Index) -> Index: ...
    @overload
    def let(self, value: Number) -> Number: ...
    def let(self, value: Number) -> Number:
        """Evaluates `value` here, once."""
        if isinstance(value, int | float):
            return value
        expression = tvm.runtime.convert(value)
        if dtype_of(expression) == "bool":
            return self.bind(expression, receiver_name())
        # TVM's analyser expands chains of bindings, in exponential time. It does not look through memory.
        return self.register(expression).value

    def bind(self, value: Expr, name: str | None = None) -> Expr:
        variable = tirx.Var(self._value_name(name), value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    def _value_name(self, name: str | None) -> str:
        """The number keeps a name from being a keyword or a function in generated source."""
        if name is None:
            return "v"
        self._name_counts[name] += 1
        return f"{name}_{self._name_counts[name]}"

    def unravel(self, index: Expr, shape: Sequence[Index]) -> list[Expr]:
        """Returns the indices of the element that has this place in row-major order."""
        indices: list[Expr] = []
        for extent in reversed(shape):
            indices.insert(0, self.let(tirx.truncmod(index, extent)))
            index = self.let(tirx.truncdiv(index, extent))
        return indices

    # Statements

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def evaluate(self, call: Expr) -> None:
        self.emit(tirx.Evaluate(call))

    def store(self, buffer: Any, index: Expr, value: Expr) -> None:
        parameter, variable = self._parameters.get(buffer.name, (None, None))
        if parameter and parameter.access == "read":
            self._parameters[buffer.name] = (replace(parameter, access="update"), variable)
        buffer, lanes = self.access(buffer, index, lanes_of(value))
        self.emit(tirx.BufferStore(buffer, value, [lanes]))

    def access(self, buffer: Any, start: Expr, lanes: int) -> tuple[Any, Index]:
        """Returns the buffer and the index that stand for `lanes` elements from `start` on."""
        return buffer, start if lanes == 1 else tirx.Ramp(start, tirx.const(1, "int64"), lanes)

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()

    @contextmanager
    def loop(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Expr]:
        """Loops as `range` does, with a positive step."""
        if stop is None:
            stop = start
            start = 0
        start = self.let(start)
        unit_step = isinstance(step, int) and step == 1
        count = self.let(stop - start if unit_step else (stop - start + (step - 1)) // step)
        iteration = tirx.Var("i", "int32")
        with self._scope() as body:
            yield self.let(iteration * step + start)
        self.emit(tirx.For(iteration, 0, count, tirx.ForKind.SERIAL, sequence(body)))

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.While(condition, sequence(body)))

    @contextmanager
    def when(self, *conditions: Condition) -> Iterator[None]:
        """Runs the body if all conditions hold. All are evaluated: there is no short circuit."""
        with self._scope() as body:
            yield
        self.emit(tirx.IfThenElse(constant(tirx.all(*conditions), "bool"), sequence(body), None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Opens the else branch of the `when` just before."""
        branch = self._scopes[-1].pop()
        with self._scope() as body:
            yield
        self.emit(tirx.IfThenElse(branch.condition, branch.then_case, sequence(body)))

    # Parallelism

    @abstractmethod
    def each_row(self, rows: Expr) -> AbstractContextManager[Expr]:
        """Runs the body for each index below `rows`, which is one of the step's sizes, in any order."""

    @abstractmethod
    def each_element(self, shape: Sequence[Index]) -> AbstractContextManager[list[Expr]]:
        """Runs the body for each index of an array, by one thread, and ends when all have. It is for untuned work."""

    @contextmanager
    def thread_loop(self, start: Index, stop: Index | None = None) -> Iterator[Expr]:
        """A loop whose iterations the task's threads divide. A register written in it differs until `all_reduce`."""
        with self.loop(start, stop) as index:
            yield index

    def all_reduce(self, value: Expr, combine: Combine) -> Expr:
        """Folds the values of the task's threads, and gives each thread the result."""
        return value

    def all_argmax(self, index: Expr, score: Expr) -> tuple[Expr, Expr]:
        """Returns, among the pairs of the task's threads, that with the highest score and then the lowest index."""
        return index, score

    # The result

    @abstractmethod
    def finish(self) -> Kernel:
        """Returns the kernel. The builder is spent."""

    def _signature(self) -> tuple[tuple[Parameter, ...], list[Any]]:
        """Returns the parameters and their TIR variables, with the outputs last."""
        ordered = sorted(self._parameters.values(), key=lambda entry: entry[0].access == "output")
        return tuple(parameter for parameter, _ in ordered), [variable for _, variable in ordered]


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
