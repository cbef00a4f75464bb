"""A kernel's memory: arrays over flat buffers, and mutable registers."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import tvm
from tvm import tirx

from gorgon.tir_kernels.dsl.expressions import Expr, Index, Number, cast, constant

if TYPE_CHECKING:
    from gorgon.tir_kernels.dsl.builder import Builder

Indices: TypeAlias = Index | tuple[Index, ...]


def flat_buffer(name: str, dtype: str, size: Index, scope: str) -> Any:
    return tirx.decl_buffer((size,), dtype, name, scope=scope, layout=None)


class Array:
    """A row-major view of a flat buffer. Indices that are left out at the end are zero."""

    def __init__(self, builder: "Builder", buffer: Any, dtype: str, shape: Sequence[Index], offset: Index = 0) -> None:
        self.dtype = dtype
        self.shape = tuple(shape)
        self._builder = builder
        self._buffer = buffer
        self._offset = offset

    def extent(self, axis: int = 0) -> int:
        """Returns the size of an axis that is known when the kernel is built."""
        size = self.shape[axis]
        if not isinstance(size, int):
            raise TypeError(f"axis {axis} of {self._buffer.name} is {size}, which is known only at run time")
        return size

    def __getitem__(self, index: Indices) -> Expr:
        return self.load(index, 1)

    def __setitem__(self, index: Indices, value: Number) -> None:
        """Stores a scalar, or a vector over consecutive elements."""
        self._builder.store(self._buffer, self._flat(index), constant(value, self.dtype))

    def load(self, index: Indices, lanes: int) -> Expr:
        """Loads a vector of consecutive elements."""
        buffer, flat = self._builder.access(self._buffer, self._flat(index), lanes)
        return tirx.BufferLoad(buffer, [flat])

    def view(self, *index: Index, shape: Sequence[Index] | None = None) -> "Array":
        """Returns the array that starts at `index`. By default it has the axes that `index` leaves out."""
        offset = self._builder.let(self._flat(index))
        return Array(self._builder, self._buffer, self.dtype, shape or self.shape[len(index) :], offset)

    def reshape(self, *shape: Index) -> "Array":
        return Array(self._builder, self._buffer, self.dtype, shape, self._offset)

    def pointer_to(self, index: Index, dtype: str, size: int) -> "Array":
        """Returns the memory from `index` on as an array of any type, with an address of its own.

        The compiler takes it for other memory, so the kernel must not write either.
        """
        buffer = flat_buffer("pointed", dtype, size, "global")
        pointer = tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"), self.address(index))
        self._builder.emit(tirx.DeclBuffer(buffer, data=self._builder.bind(pointer)))
        return Array(self._builder, buffer, dtype, (size,))

    def address(self, *index: Index) -> Expr:
        return tirx.address_of(self[index])

    def _flat(self, index: Indices) -> Expr:
        indices = index if isinstance(index, tuple) else (index,)
        flat = self._offset
        stride: Index = 1
        for axis in reversed(range(len(self.shape))):
            if axis < len(indices):
                flat = flat + widen(indices[axis]) * stride
            if axis:
                stride = stride * widen(self.shape[axis])
        return cast(flat, "int64")


def widen(index: Index) -> Index:
    """Offsets are 64 bits wide, since a tensor may have more than 2**31 elements."""
    return index if isinstance(index, int) else cast(index, "int64")


class Register:
    """A mutable scalar or vector. Reading `value` gives a snapshot, which later writes do not change."""

    def __init__(self, builder: "Builder", buffer: Any, dtype: str, name: str | None) -> None:
        self._builder = builder
        self._buffer = buffer
        self._dtype = dtype
        self._name = name

    @property
    def live(self) -> Expr:
        """The value at the time of each evaluation, which is what a loop's condition needs."""
        return tirx.BufferLoad(self._buffer, [0])

    @property
    def value(self) -> Expr:
        return self._builder.bind(self.live, self._name)

    @value.setter
    def value(self, value: Number) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, constant(value, self._dtype), [0]))
