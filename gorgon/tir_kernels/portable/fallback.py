"""A plain kernel for any standard Relax operator, so that a new block works before it is tuned.

TVM's legalisation defines each operator as a few blocks: loop nests that compute one element of a buffer, perhaps by a
reduction. Here each block becomes one pass over its buffer, with a thread for each element and the reduction in index
order. A row's result therefore does not depend on the other rows. Functions such as `tanh` are the platform's own.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from gorgon.formats.manifest import SIZES
from gorgon.tir_kernels.dsl.arrays import Array
from gorgon.tir_kernels.dsl.builder import Builder, Parameter
from gorgon.tir_kernels.dsl.expressions import Expr, Index, Number, cast


class UnsupportedDefinition(Exception):
    """TVM defines the operator by something other than blocks, as it does a sort or a scan."""


class Definition:
    """The buffers and blocks of a legalised PrimFunc. Its first `argument_count` parameters are those of the call."""

    def __init__(self, function: Any, argument_count: int) -> None:
        if not isinstance(function.body, s_tir.SBlockRealize):
            raise UnsupportedDefinition
        root = function.body.block
        parameters = list(function.params)
        inputs = [each for each in parameters[:argument_count] if isinstance(each.ty, tirx.BufferType)]
        self.inputs = {f"input{index}": buffer for index, buffer in enumerate(inputs)}
        self.outputs = {f"output{index}": buffer for index, buffer in enumerate(parameters[argument_count:])}
        self.temporaries = {f"temporary{index}": buffer for index, buffer in enumerate(root.alloc_buffers)}
        self.blocks = list(_blocks(root.body))


def write_fallback(k: Builder, definition: Definition, constants: Mapping[str, Number]) -> None:
    """`constants` stand in for some inputs. The temporaries are outputs too, so that their memory is planned."""
    translator = _Translator(k)
    for name, buffer in definition.inputs.items():
        if name in constants:
            translator.constants[buffer] = constants[name]
        else:
            translator.declare(name, buffer, output=False)
    for name, buffer in {**definition.outputs, **definition.temporaries}.items():
        translator.declare(name, buffer, output=True)
    for block in definition.blocks:
        translator.write_block(block)


def _blocks(statement: Any) -> Iterator[Any]:
    """Yields the blocks in the order in which they run. Each states its own domain, so the loops are not needed."""
    if isinstance(statement, tirx.SeqStmt):
        for part in statement.seq:
            yield from _blocks(part)
    elif isinstance(statement, tirx.For):
        yield from _blocks(statement.body)
    elif isinstance(statement, s_tir.SBlockRealize):
        yield statement.block
    else:
        raise UnsupportedDefinition


class _Translator:
    """Restates a definition's expressions over the builder's arrays and loop indices."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self.constants: dict[Any, Number] = {}
        self._arrays: dict[Any, Array] = {}
        self._values: dict[Any, Expr] = {}

    def declare(self, name: str, buffer: Any, output: bool) -> None:
        extents = [self._extent(size) for size in buffer.shape] or [1]
        parameter = Parameter(name, _storage_type(str(buffer.dtype)), "output" if output else "read", shape=())
        self._arrays[buffer] = self._k.pointer(parameter, extents)

    def write_block(self, block: Any) -> None:
        k = self._k
        spatial = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]
        reduced = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.CommReduce]
        if len(spatial) + len(reduced) < len(block.iter_vars):
            raise UnsupportedDefinition
        with k.each_element([self._extent(axis.dom.extent) for axis in spatial] or [1]) as indices:
            for axis, index in zip(spatial, indices, strict=False):
                self._bind_axis(axis, index)
            if block.init is not None:
                self._write(block.init)
            with ExitStack() as loops:
                for axis in reduced:
                    self._bind_axis(axis, loops.enter_context(k.loop(self._extent(axis.dom.extent))))
                self._write(block.body)

    def _bind_axis(self, axis: Any, index: Expr) -> None:
        self._values[axis.var] = self._k.let(cast(index, str(axis.var.ty.dtype)) + self._expression(axis.dom.min))

    def _write(self, statement: Any) -> None:
        if isinstance(statement, tirx.SeqStmt):
            for part in statement.seq:
                self._write(part)
        elif isinstance(statement, tirx.Bind):
            self._values[statement.var] = self._k.let(self._expression(statement.value))
        elif isinstance(statement, tirx.BufferStore):
            array = self._arrays[statement.buffer]
            indices = tuple(self._expression(index) for index in statement.indices)
            array[indices] = cast(self._expression(statement.value), array.dtype)
        else:
            raise UnsupportedDefinition

    def _extent(self, size: Any) -> Index:
        return int(size) if isinstance(size, tirx.IntImm) else cast(self._expression(size), "int32")

    def _expression(self, expression: Any) -> Expr:
        return tvm_ffi.structural_map(expression, [(tvm.ir.TensorLoad, self._load), (tvm.ir.Var, self._variable)])

    def _load(self, load: Any) -> Expr:
        if load.source in self.constants:
            return cast(self.constants[load.source], str(load.ty.dtype))
        return cast(self._arrays[load.source][tuple(load.indices)], str(load.ty.dtype))

    def _variable(self, variable: Any) -> Any:
        if variable in self._values:
            return self._values[variable]
        if variable.name in SIZES and not isinstance(variable.ty, tirx.BufferType):
            return cast(self._k.scalar(variable.name), "int64")
        return variable


def _storage_type(dtype: str) -> str:
    """Relax plans a byte for each boolean."""
    return "int8" if dtype == "bool" else dtype
