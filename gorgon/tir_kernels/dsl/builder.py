"""A small typed front end for writing scheduled TIR, with Python as the macro language.

Kernels come out flat, vectorised and unrolled, so no TVM pass has to simplify them. That keeps compilation fast and
leaves every floating-point operation in the order written, which batch invariance depends on.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import tvm
from tvm import tirx

Expr: TypeAlias = Any  # a TIR expression, or a Python number that stands for one
Access: TypeAlias = Literal["read", "update", "output"]


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def constant(value: Expr, dtype: str) -> Expr:
    """`value` as an expression of `dtype`: numbers become constants and scalars are broadcast."""
    element, _, lanes = dtype.partition("x")
    if isinstance(value, bool | int | float):
        value = tirx.const(value, element)
    value = tvm.runtime.convert(value)
    return tirx.Broadcast(value, int(lanes)) if lanes and lanes_of(value) == 1 else value


def cast(value: Expr, dtype: str) -> Expr:
    """Converts each lane of `value` to `dtype`."""
    if isinstance(value, int | float):
        return tirx.const(value, dtype)
    value = tvm.runtime.convert(value)
    wanted = vector_type(dtype, lanes_of(value))
    return value if str(value.ty.dtype) == wanted else tirx.Cast(wanted, value)


class Array:
    """A row-major window on a flat buffer. Giving fewer indices than dimensions selects a smaller window."""

    def __init__(self, builder: "Builder", buffer: Any, dtype: str, shape: Sequence[Expr], offset: Expr = 0) -> None:
        self._builder, self._buffer, self._offset = builder, buffer, offset
        self.dtype, self.shape = dtype, tuple(shape)

    def _flat(self, index: Any) -> Expr:
        indices = index if isinstance(index, tuple) else (index,)
        flat, stride = self._offset, 1
        for axis in reversed(range(len(self.shape))):
            if axis < len(indices):
                flat = flat + _wide(indices[axis]) * stride
            if axis:
                stride = stride * _wide(self.shape[axis])
        return cast(flat, "int64")

    def __getitem__(self, index: Any) -> Expr:
        return self.load(index, 1)

    def __setitem__(self, index: Any, value: Expr) -> None:
        """Stores a scalar, or a vector over consecutive elements."""
        value = constant(value, self.dtype)
        self._builder.store(self._buffer, self._flat(index), value)

    def load(self, index: Any, lanes: int) -> Expr:
        buffer, flat = self._builder.access(self._buffer, self._flat(index), lanes)
        return tirx.BufferLoad(buffer, [flat])

    def window(self, *index: Expr, shape: Sequence[Expr] | None = None) -> "Array":
        offset = self._builder.let(self._flat(index))
        return Array(self._builder, self._buffer, self.dtype, shape or self.shape[len(index) :], offset)

    def address(self, *index: Expr) -> Expr:
        return tirx.address_of(self[index])


def _wide(index: Expr) -> Expr:
    return index if isinstance(index, int) else cast(index, "int64")


class Register:
    """A mutable scalar or vector. Reading `value` gives a snapshot, which later writes do not change."""

    def __init__(self, builder: "Builder", buffer: Any, dtype: str) -> None:
        self._builder, self._buffer, self._dtype = builder, buffer, dtype

    @property
    def live(self) -> Expr:
        """The value at the time of each evaluation, for loop conditions."""
        return tirx.BufferLoad(self._buffer, [0])

    @property
    def value(self) -> Expr:
        return self._builder.bind(self.live)

    @value.setter
    def value(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, constant(value, self._dtype), [0]))


@dataclass(frozen=True)
class Parameter:
    name: str
    dtype: str
    access: Access
    shape: tuple[int | str, ...] | None  # a string names a scalar parameter; None for a scalar


@dataclass(frozen=True)
class Kernel:
    """A PrimFunc and its parameters: inputs first, then outputs, as `call_tir` passes them."""

    name: str
    function: Any
    parameters: tuple[Parameter, ...]


class Builder:
    """On a GPU, a team of threads runs what one thread does here. `spread` and `across` say what they may share."""

    lanes = 16  # of a logical vector; LLVM splits it for narrower hardware, so reductions keep one order everywhere
    rows_per_task = 8  # of light work
    team = 1
    member: Expr = 0

    def __init__(self, name: str) -> None:
        self._name = name
        self._parameters: dict[str, tuple[Parameter, Any]] = {}
        self._sizes: dict[str, Expr] = {}
        self._declarations: list[Any] = []
        self._scopes: list[list[Any]] = [[]]

    def scalar(self, name: str) -> Expr:
        variable = tirx.Var(name, "int64")  # as Relax has its sizes
        self._parameters[name] = (Parameter(name, "int64", "read", None), variable)
        self._sizes[name] = cast(variable, "int32")
        return self._sizes[name]

    def tensor(self, name: str, dtype: str, shape: Sequence[Expr], output: bool = False) -> Array:
        """A parameter. One that is written but is no `output` is updated in place."""
        pointer = tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"))
        named = tuple(next((key for key, value in self._sizes.items() if value is size), size) for size in shape)
        self._parameters[name] = (Parameter(name, dtype, "output" if output else "read", named), pointer)
        buffer = flat_buffer(name, dtype, tirx.const(2**40, "int64"), "global")
        self._declarations.append(tirx.DeclBuffer(buffer, data=pointer))
        return Array(self, buffer, dtype, shape)

    def scratch(self, dtype: str, *shape: int) -> Array:
        """An uninitialised array on the stack of the thread that runs this scope."""
        size = 1
        for extent in shape:
            size *= extent
        buffer = flat_buffer("scratch", dtype, size, "local")
        self.emit(tirx.AllocBuffer(buffer))
        return Array(self, buffer, dtype, shape)

    def register(self, initial: Expr, dtype: str | None = None) -> Register:
        dtype = dtype or ("int32" if isinstance(initial, int) else str(tvm.runtime.convert(initial).ty.dtype))
        buffer = flat_buffer("register", dtype, 1, "local")
        self.emit(tirx.AllocBuffer(buffer))
        register = Register(self, buffer, dtype)
        register.value = initial
        return register

    def emit(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def store(self, buffer: Any, index: Expr, value: Expr) -> None:
        parameter, variable = self._parameters.get(buffer.name, (None, None))
        if parameter and parameter.access == "read":
            self._parameters[buffer.name] = (replace(parameter, access="update"), variable)
        buffer, index = self.access(buffer, index, lanes_of(value))
        self.emit(tirx.BufferStore(buffer, value, [index]))

    def access(self, buffer: Any, start: Expr, lanes: int) -> tuple[Any, Expr]:
        """The buffer and the index that stand for `lanes` elements from `start` on."""
        return buffer, start if lanes == 1 else tirx.Ramp(start, tirx.const(1, "int64"), lanes)

    def evaluate(self, call: Expr) -> None:
        self.emit(tirx.Evaluate(call))

    def let(self, value: Expr) -> Expr:
        """Evaluates `value` here, once."""
        if isinstance(value, int | float):
            return value
        value = tvm.runtime.convert(value)
        if str(value.ty.dtype) != "bool":
            # TVM's analyser expands chains of bindings, in exponential time. It does not look through memory.
            value = self.register(value).live
        return self.bind(value)

    def bind(self, value: Expr) -> Expr:
        variable = tirx.Var("v", value.ty)
        self.emit(tirx.Bind(variable, value))
        return variable

    @contextmanager
    def _scope(self) -> Iterator[list[Any]]:
        self._scopes.append([])
        yield self._scopes[-1]
        self._scopes.pop()

    @contextmanager
    def loop(self, start: Expr, stop: Expr | None = None, step: Expr = 1) -> Iterator[Expr]:
        """Like `range`, with a positive step."""
        if stop is None:
            start, stop = 0, start
        start = self.let(start)
        single = isinstance(step, int) and step == 1
        count = self.let(stop - start if single else (stop - start + (step - 1)) // step)
        index = tirx.Var("i", "int32")
        with self._scope() as body:
            yield self.let(index * step + start)
        self.emit(tirx.For(index, 0, count, tirx.ForKind.SERIAL, sequence(body)))

    @contextmanager
    def spread(self, start: Expr, stop: Expr | None = None) -> Iterator[Expr]:
        """A loop whose iterations a team divides. A register written in it is each member's own until `across`."""
        with self.loop(start, stop) as index:
            yield index

    def across(self, value: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Folds the members' values."""
        return value

    def first_best(self, index: Expr, score: Expr) -> tuple[Expr, Expr]:
        """Among the members' pairs, that with the highest score, and then the lowest index."""
        return index, score

    @contextmanager
    def parallel(self, tasks: Expr) -> Iterator[Expr]:
        """A loop whose iterations the thread pool hands out one by one."""
        tasks = self.let(constant(tasks, "int32"))
        self.evaluate(tirx.call_extern("int32", "gorgon_pool_expect", tasks))
        index = tirx.Var("task", "int32")
        with self._scope() as body:
            yield index
        self.emit(tirx.For(index, 0, tasks, tirx.ForKind.PARALLEL, sequence(body)))

    @contextmanager
    def repeat_while(self, condition: Expr) -> Iterator[None]:
        with self._scope() as body:
            yield
        self.emit(tirx.While(condition, sequence(body)))

    @contextmanager
    def when(self, *conditions: Expr) -> Iterator[None]:
        """Runs the body if all conditions hold. All are evaluated: there is no short circuit."""
        with self._scope() as body:
            yield
        self.emit(tirx.IfThenElse(constant(tirx.all(*conditions), "bool"), sequence(body), None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The else branch of the `when` just before."""
        branch = self._scopes[-1].pop()
        with self._scope() as body:
            yield
        self.emit(tirx.IfThenElse(branch.condition, branch.then_case, sequence(body)))

    def finish(self) -> Kernel:
        ordered = sorted(self._parameters.values(), key=lambda entry: entry[0].access == "output")
        # LLVM rejects a function with a parallel loop unless it returns int32.
        body = sequence([*self._declarations, *self._scopes[0], tirx.Return(tirx.const(0, "int32"))])
        function = tirx.PrimFunc([variable for _, variable in ordered], body, tvm.ir.PrimType("int32"))
        function = function.with_attr({"tirx.is_scheduled": True, "op_pattern": 8})
        return Kernel(self._name, function, tuple(parameter for parameter, _ in ordered))


Make: TypeAlias = Callable[[str], Builder]  # a kernel that takes one of these serves GPUs too


def flat_buffer(name: str, dtype: str, size: Expr, scope: str) -> Any:
    return tirx.decl_buffer((size,), dtype, name, scope=scope, layout=None)


def sequence(statements: list[Any]) -> Any:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)
