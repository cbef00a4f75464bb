"""Rewrites straight-line Relax in one sweep, in time linear in its length.

TVM's pattern rewriter starts again after each match, which is quadratic in a model's depth.
"""

import json
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tvm
from tvm import relax


@dataclass(frozen=True)
class Operation:
    """A binding, with Relax's operators and our own in one form."""

    variable: Any
    name: str
    arguments: list[Any]
    attributes: dict[str, Any] = field(default_factory=dict)


def _operation(binding: Any) -> Operation:
    value = binding.value
    if not isinstance(value, tvm.ir.Call):
        return Operation(binding.var, "", [value])
    if value.op.name == "relax.call_pure_packed":
        callee, attributes, *arguments = value.args
        return Operation(binding.var, callee.global_symbol, arguments, json.loads(attributes.value))
    epsilon = {"epsilon": value.attrs.epsilon} if value.op.name.endswith("_norm") else {}
    return Operation(binding.var, value.op.name, list(value.args), epsilon)


def _variables(value: Any) -> list[Any]:
    if isinstance(value, tvm.ir.Tuple):
        return [variable for item in value.fields for variable in _variables(item)]
    if isinstance(value, tvm.ir.TupleGetItem):
        return _variables(value.tuple_value)
    return [value] if isinstance(value, tvm.ir.Var) else []


class Sweep:
    """A rule looks ahead from one operation, emits something better, and `replace`s the results it covers."""

    def __init__(self, builder: Any, function: Any) -> None:
        self.builder, self._function = builder, function
        [self._block] = function.body.blocks
        self._operations = {binding.var: _operation(binding) for binding in self._block.bindings}
        self._users: dict[Any, list[Operation]] = defaultdict(list)
        for operation in self._operations.values():
            for argument in operation.arguments:
                for variable in _variables(argument):
                    self._users[variable].append(operation)
        self._replacements: dict[Any, Any] = {}

    def producer(self, variable: Any) -> Operation | None:
        return self._operations.get(variable)

    def users(self, operation: Operation, *names: str) -> list[Operation]:
        return [user for user in self._users[operation.variable] if user.name in names]

    def sole_user(self, operation: Operation, *names: str) -> Operation | None:
        users = self._users[operation.variable]
        return users[0] if len(users) == 1 and users[0].name in names else None

    def replace(self, operation: Operation, value: Any | None) -> None:
        """None drops an operation whose result is no longer used."""
        self._replacements[operation.variable] = value

    def current(self, value: Any) -> Any:
        """`value` in terms of the variables of the new function."""
        if isinstance(value, tvm.ir.Call):
            return tvm.ir.Call(
                value.op, [self.current(argument) for argument in value.args], value.attrs, value.ty_args
            )
        if isinstance(value, tvm.ir.Tuple):
            return relax.Tuple([self.current(item) for item in value.fields])
        if isinstance(value, tvm.ir.TupleGetItem):
            return relax.TupleGetItem(self.current(value.tuple_value), value.index)
        return self._replacements.get(value, value) if isinstance(value, tvm.ir.Var) else value

    def run(self, rule: Callable[["Sweep", Operation], None]) -> Any:
        builder, function = self.builder, self._function
        builder.begin_scope(function.params)
        builder._begin_dataflow_block()
        for binding in self._block.bindings:
            if binding.var not in self._replacements:
                rule(self, self._operations[binding.var])
            if binding.var not in self._replacements:
                emit = builder.emit if isinstance(binding.var, relax.DataflowVar) else builder.emit_output
                self._replacements[binding.var] = emit(self.current(binding.value))
        body = builder.normalize(relax.SeqExpr([builder._end_block()], self.current(function.body.body)))
        builder.end_scope()
        return relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)


def sweep_pass(name: str, rule: Callable[[Sweep, Operation], None]) -> Any:
    def transform(module: Any, context: Any) -> Any:
        builder = relax.BlockBuilder(module)
        for variable, function in module.functions_items():
            if isinstance(function, relax.Function):
                builder.update_func(variable, Sweep(builder, function).run(rule))
        return builder.get()

    return tvm.transform.module_pass(transform, opt_level=0, name=name)
