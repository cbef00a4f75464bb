"""TIR expressions as kernels see them: their types, constants and conversions."""

from typing import Any, Protocol, TypeAlias

import tvm
from tvm import tirx


class Expr(Protocol):
    """A TIR scalar or vector. TVM has no type annotations, so this lists what kernels do with one."""

    ty: Any

    def __add__(self, other: "Number") -> "Expr": ...
    def __radd__(self, other: "Number") -> "Expr": ...
    def __sub__(self, other: "Number") -> "Expr": ...
    def __rsub__(self, other: "Number") -> "Expr": ...
    def __mul__(self, other: "Number") -> "Expr": ...
    def __rmul__(self, other: "Number") -> "Expr": ...
    def __truediv__(self, other: "Number") -> "Expr": ...
    def __rtruediv__(self, other: "Number") -> "Expr": ...
    def __floordiv__(self, other: "Index") -> "Expr": ...
    def __rfloordiv__(self, other: "Index") -> "Expr": ...
    def __mod__(self, other: "Index") -> "Expr": ...
    def __and__(self, other: "Index") -> "Expr": ...
    def __or__(self, other: "Index") -> "Expr": ...
    def __xor__(self, other: "Index") -> "Expr": ...
    def __lshift__(self, other: "Index") -> "Expr": ...
    def __rshift__(self, other: "Index") -> "Expr": ...
    def __neg__(self) -> "Expr": ...
    def __invert__(self) -> "Expr": ...
    def __lt__(self, other: "Number") -> "Expr": ...
    def __le__(self, other: "Number") -> "Expr": ...
    def __gt__(self, other: "Number") -> "Expr": ...
    def __ge__(self, other: "Number") -> "Expr": ...


# Python's own numbers stand for constants wherever a kernel takes one of these.
Index: TypeAlias = Expr | int
Number: TypeAlias = Expr | int | float
Condition: TypeAlias = Expr | bool


def vector_type(dtype: str, lanes: int) -> str:
    return dtype if lanes == 1 else f"{dtype}x{lanes}"


def dtype_of(value: Expr) -> str:
    """Returns the whole type, such as "float32x16"."""
    return str(value.ty.dtype)


def element_type(value: Expr) -> str:
    """Returns the type of one lane."""
    return dtype_of(value).partition("x")[0]


def lanes_of(value: Expr) -> int:
    return int(value.ty.dtype.lanes)


def constant(value: Number, dtype: str) -> Expr:
    """Returns `value` as an expression of `dtype`: numbers become constants, and scalars are broadcast."""
    element, _, lanes = dtype.partition("x")
    expression = tirx.const(value, element) if isinstance(value, int | float) else tvm.runtime.convert(value)
    return tirx.Broadcast(expression, int(lanes)) if lanes and lanes_of(expression) == 1 else expression


def like(value: Number, model: Expr) -> Expr:
    """Returns `value` with the type of `model`."""
    return constant(value, dtype_of(model))


def cast(value: Number, dtype: str) -> Expr:
    """Converts each lane to `dtype`."""
    if isinstance(value, int | float):
        return tirx.const(value, dtype)
    expression = tvm.runtime.convert(value)
    wanted = vector_type(dtype, lanes_of(expression))
    return expression if dtype_of(expression) == wanted else tirx.Cast(wanted, expression)


def bits(value: Expr, dtype: str) -> Expr:
    """Reinterprets each 32-bit lane as `dtype`."""
    return tirx.reinterpret(vector_type(dtype, lanes_of(value)), value)


def as_int32(word: int) -> int:
    """Returns the int32 that has the bits of an unsigned 32-bit word, for a mask whose top bit is set."""
    return word - 2**32 if word >= 2**31 else word


def equal(a: Number, b: Number) -> Expr:
    """Returns a == b. Python's `==` on expressions builds no node until it is converted."""
    return constant(a == b, "bool")


def select(condition: Condition, chosen: Number, other: Number) -> Expr:
    """Picks lane by lane, and evaluates both sides. Numbers and scalars take the type of the other side."""
    typed = [side for side in (chosen, other) if not isinstance(side, int | float)]
    if typed:
        element = element_type(typed[0])
    else:
        element = "int32" if isinstance(chosen, int) else "float32"
    mask = constant(condition, "bool")
    sides = [constant(side, element) for side in (chosen, other)]
    dtype = vector_type(element, max(lanes_of(part) for part in (mask, *sides)))
    return tirx.Select(mask, *(constant(side, dtype) for side in sides))


def clamp(value: Expr, lowest: float, highest: float) -> Expr:
    return tirx.min(tirx.max(value, like(lowest, value)), like(highest, value))
