"""Rewrites straight-line Relax in one sweep, in time linear in its length.

TVM's pattern rewriter starts again after each match, which is quadratic in a model's depth. A rule here gives a
variable a new definition of the same type, so nothing that uses the variable has to change.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import tvm
from tvm import relax

from gorgon.compiler.operators import OperatorCall, callee_name


@dataclass(frozen=True, eq=False)
class Binding:
    variable: Any
    value: Any

    @cached_property
    def callee(self) -> str:
        """The name of the operator that it calls, such as "relax.add" or "gorgon.norm", or else ""."""
        return callee_name(self.value)

    @cached_property
    def call(self) -> OperatorCall | None:
        """The call, if it is of one of Gorgon's operators."""
        return OperatorCall.read(self.value)


class Sweep:
    """Shows a rule each binding of one function. The rule may `redefine` or `remove` it and its neighbours."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._bindings = {each.var: Binding(each.var, each.value) for each in straight_line(function)}
        self._replacements: dict[Binding, list[Any]] = {}

    def producer(self, variable: Any) -> Binding | None:
        return self._bindings.get(variable)

    def users(self, binding: Binding) -> list[Binding]:
        return self._users[binding.variable]

    def sole_user(self, binding: Binding) -> Binding | None:
        users = self.users(binding)
        return users[0] if len(users) == 1 else None

    def is_replaced(self, binding: Binding) -> bool:
        return binding in self._replacements

    def redefine(self, binding: Binding, value: Any, before: list[Binding] | None = None) -> None:
        """Gives a variable a new value, which may use the new bindings `before` it."""
        bindings = [*(before or ()), Binding(binding.variable, value)]
        self._replacements[binding] = [relax.VarBinding(each.variable, each.value) for each in bindings]

    def remove(self, binding: Binding) -> None:
        """Drops a binding whose variable is no longer used."""
        self._replacements[binding] = []

    def run(self, rule: "Rule") -> Any:
        for binding in self._bindings.values():
            if not self.is_replaced(binding):
                rule(self, binding)
        function = self._function
        if not self._replacements:
            return function
        bindings = []
        for old, binding in zip(straight_line(function), self._bindings.values(), strict=True):
            bindings += self._replacements.get(binding, [old])
        body = relax.SeqExpr([relax.DataflowBlock(bindings)], function.body.body)
        rewritten = relax.Function(function.params, body, function.ret_ty, function.is_pure, function.attrs)
        return relax.BlockBuilder().normalize(rewritten)

    @cached_property
    def _users(self) -> dict[Any, list[Binding]]:
        users = defaultdict(list)
        for binding in self._bindings.values():
            for variable in _variables(binding.value):
                users[variable].append(binding)
        return users


Rule = Callable[[Sweep, Binding], None]


def new_binding(name: str, call: OperatorCall) -> Binding:
    value = call.to_relax()
    return Binding(relax.DataflowVar(name, value.ty), value)


def straight_line(function: Any) -> list[Any]:
    """Returns the bindings of a function that has no control flow, in order."""
    return [binding for block in function.body.blocks for binding in block.bindings]


def sweep_pass(name: str, rule: Rule) -> Any:
    def transform(function: Any, module: Any, context: Any) -> Any:
        return Sweep(function).run(rule)

    return relax.transform.function_pass(transform, opt_level=0, name=name)


def _variables(value: Any) -> list[Any]:
    if isinstance(value, tvm.ir.Var):
        return [value]
    if isinstance(value, tvm.ir.TupleGetItem):
        return _variables(value.tuple_value)
    if isinstance(value, tvm.ir.Call | tvm.ir.Tuple):
        parts = value.args if isinstance(value, tvm.ir.Call) else value.fields
        return [variable for part in parts for variable in _variables(part)]
    return []
