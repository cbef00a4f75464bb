"""Gorgon's operators as Relax operators.

Each spec of `gorgon.tir_kernels.ops` is registered as the operator "gorgon.NAME", and its fields are the call's
attributes. A call takes the step's sizes and the loop's state if the spec needs them, then its scalars and inputs.
It yields its outputs, then the new version of each input that it updates, then that of the state if it updates that.
"""

import dataclasses
import functools
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import tvm
import tvm_ffi
from tvm import relax, tirx

from gorgon.formats.kv import KV_FORMATS, KvFormat
from gorgon.formats.manifest import SIZES
from gorgon.formats.weights import WEIGHT_FORMATS, WeightFormat
from gorgon.tir_kernels.ops.base import Operator
from gorgon.tir_kernels.ops.rules import RULES, Rule

Tensor: TypeAlias = Any  # a Relax variable
STATE = "state"  # names the loop's state among a function's parameters and a call's results

_PREFIX = "gorgon."
_SPECS: dict[str, type[Operator]] = {}  # by Relax's name, once they have been used


def dimensions(tensor: Tensor) -> list[Any]:
    """Returns a tensor's shape, as integers and expressions of the step's sizes."""
    return [int(size) if isinstance(size, tirx.IntImm) else size for size in tensor.ty.shape.values]


def row_width(tensor: Tensor) -> int | None:
    """Returns the width of a float32 matrix that has a row for each of the step's rows or outputs, or else None."""
    if not isinstance(tensor.ty, relax.TensorType) or tensor.ty.ndim != 2 or str(tensor.ty.dtype) != "float32":
        return None
    count, width = dimensions(tensor)
    return width if isinstance(count, tirx.Var) and count.name in SIZES and isinstance(width, int) else None


@dataclass(frozen=True)
class OperatorCall:
    """One call of an operator, with its arguments by name."""

    operator: Operator
    inputs: Mapping[str, Tensor]
    scalars: Mapping[str, int] = field(default_factory=dict)
    step: tuple[Any, ...] = ()  # the sizes and the state, for an operator that takes them

    @classmethod
    def read(cls, call: Any) -> "OperatorCall | None":
        """Returns None for any expression but a call of one of Gorgon's operators."""
        spec = _SPECS.get(callee_name(call))
        if spec is None:
            return None
        operator = _decode_operator(spec, call.attrs)
        arguments = iter(call.args)
        step = (next(arguments), next(arguments)) if operator.takes_state else ()
        scalars = {name: int(next(arguments)) for name in operator.scalars}
        return cls(operator, dict(zip(operator.inputs, arguments, strict=True)), scalars, step)

    def to_relax(self) -> Any:
        operator = self.operator
        arguments = [
            *self.step,
            *(relax.prim_value(self.scalars[name]) for name in operator.scalars),
            *(self.inputs[name] for name in operator.inputs),
        ]
        return tvm.ir.Call(_register(type(operator)), arguments, _encode_operator(operator), ret_ty=self.result_type())

    @property
    def result_names(self) -> list[str]:
        state = [STATE] if self.operator.updates_state else []
        return [*self.operator.outputs, *self.operator.updated_inputs, *state]

    def sizes(self) -> dict[str, Any]:
        """Returns what each named dimension of the spec stands for: that of an input, or else the step's own size."""
        found = dict(zip(SIZES, self.step[0].ty.values, strict=True)) if self.step else {}
        for name, operand in self.operator.inputs.items():
            if operand.shape[0] in SIZES:
                given = dimensions(self.inputs[name])
                if tuple(given[1:]) != operand.shape[1:]:
                    raise TypeError(f"{self.operator.label} takes {name} as {operand.shape}, and not as {given}")
                found[str(operand.shape[0])] = given[0]
        return found

    def result_type(self) -> Any:
        sizes = self.sizes()
        types = [
            relax.TensorType([sizes[size] if isinstance(size, str) else size for size in output.shape], output.dtype)
            for output in self.operator.outputs.values()
        ]
        types += [self.inputs[name].ty for name in self.operator.updated_inputs]
        if self.operator.updates_state:
            types.append(relax.AnyType())
        return types[0] if len(types) == 1 else tvm.ir.TupleType(types)


def callee_name(expression: Any) -> str:
    """Returns the name of the operator that an expression calls, such as "relax.add", or else ""."""
    is_operator_call = isinstance(expression, tvm.ir.Call) and isinstance(expression.op, tvm.ir.Op)
    return str(expression.op.name) if is_operator_call else ""


@functools.cache
def _register(spec: type[Operator]) -> Any:
    name = _PREFIX + spec.name
    if _SPECS.setdefault(name, spec) is not spec:
        raise TypeError(f"{spec.__qualname__} and {_SPECS[name].__qualname__} are both called {name}")
    tvm.ir.register_op_attr(name, "FInferType", _infer_type)
    tvm.ir.register_op_attr(name, "FPurity", True)
    return tvm.ir.Op.get(name)


def _infer_type(call: Any, builder: Any) -> Any:
    known = OperatorCall.read(call)
    return known and known.result_type()


@functools.cache
def _encode_operator(operator: Operator) -> Any:
    return tvm.ir.DictAttrs(_encode(operator))


@functools.cache
def _decode_operator(spec: type[Operator], attributes: Any) -> Operator:
    return _decode(spec, dict(attributes.items()))


def _encode(value: Any) -> Any:
    """Turns a field into numbers, strings, lists and maps. A format stands as its name."""
    if isinstance(value, WeightFormat | KvFormat):
        return value.name
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    fields = {each.name: _encode(getattr(value, each.name)) for each in dataclasses.fields(value)}
    return {"name": value.name, **fields} if isinstance(value, Rule) else fields


def _decode(annotation: Any, value: Any) -> Any:
    if annotation in (WeightFormat, WeightFormat | None) and value is not None:
        return WEIGHT_FORMATS[value]
    if annotation is KvFormat:
        return KV_FORMATS[value]
    if isinstance(value, tvm_ffi.Array):
        return tuple(_decode(typing.get_args(annotation)[0], item) for item in value)
    if not isinstance(value, Mapping):
        return value
    if annotation is Rule:
        kind = RULES[value["name"]]
    else:  # a dataclass, perhaps an optional one
        kind = next(iter(typing.get_args(annotation)), annotation)
    return kind(**{each.name: _decode(each.type, value[each.name]) for each in dataclasses.fields(kind)})
