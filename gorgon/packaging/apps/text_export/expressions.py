"""Compiles Jinja's expressions."""

from collections import Counter
from collections.abc import Callable

from jinja2 import nodes

from gorgon.packaging.apps.text_export import jinja_builtins
from gorgon.packaging.apps.text_export.program import ITEM, LOOP_INDEX, LOOP_ITEMS, NOTHING, Kind, Op, TemplateProgram

_BINARY = {
    "and": Op.AND,
    "or": Op.OR,
    "+": Op.ADD,
    "-": Op.SUBTRACT,
    "*": Op.MULTIPLY,
    "//": Op.DIVIDE,
    "%": Op.MODULO,
}
_JINJA_NAMES = ("loop", "self", "varargs", "kwargs", "caller")
_SELECTIONS = ("select", "reject", "selectattr", "rejectattr")


class Expressions:
    """Adds expressions to a program. Each method returns the row of its expression's node."""

    def __init__(self, program: TemplateProgram, template: nodes.Template) -> None:
        self.in_loop = False
        self._program = program
        macros = list(template.find_all(nodes.Macro))
        targets = [name.name for name in template.find_all(nodes.Name) if name.ctx != "load"]
        self._assigned = Counter(targets + [macro.name for macro in macros])
        self._macros = {macro.name: macro for macro in macros if self._assigned[macro.name] == 1}

    def value(self, node: nodes.Node | None) -> int:
        program = self._program
        match node:
            case None:
                return NOTHING
            case nodes.Const(value=constant) | nodes.TemplateData(data=constant):
                return program.constant(constant)
            case nodes.Name(name=name):
                return program.unsupported(f"{name} as a value") if name in _JINJA_NAMES else program.variable(name)
            case nodes.List(items=items):
                return program.collect(Kind.LIST, [self.value(item) for item in items])
            case nodes.Dict(items=pairs) if _are_distinct_constants([pair.key for pair in pairs]):
                return program.collect(
                    Kind.DICT, [self.value(part) for pair in pairs for part in (pair.key, pair.value)]
                )
            case nodes.Not(node=operand):
                return program.node(Op.NOT, self.value(operand))
            case nodes.Neg(node=operand):
                return program.node(Op.SUBTRACT, program.constant(0), self.value(operand))
            case nodes.BinExpr(operator=operator, left=left, right=right) if operator in _BINARY:
                return program.node(_BINARY[operator], self.value(left), self.value(right))
            case nodes.Concat(nodes=parts):
                rows = [self.value(part) for part in parts]
                return program.node(Op.JOIN, program.collect(Kind.LIST, rows), program.constant(""))
            case nodes.CondExpr(test=test, expr1=chosen, expr2=other):
                otherwise = program.undefined() if other is None else self.value(other)
                return program.node(Op.CHOOSE, self.value(test), self.value(chosen), otherwise)
            case nodes.Compare(expr=left, ops=[operand]):
                other_row = self.items(operand.expr) if operand.op in ("in", "notin") else self.value(operand.expr)
                return jinja_builtins.apply_test(program, operand.op, self.value(left), [other_row])
            case nodes.Getattr() | nodes.Getitem():
                return self._part(node)
            case nodes.Test(kwargs=[], dyn_args=None, dyn_kwargs=None):
                return jinja_builtins.apply_test(program, node.name, self.value(node.node), self._values(node.args))
            case nodes.Filter(dyn_args=None, dyn_kwargs=None):
                return self._filter(node)
            case nodes.Call(dyn_args=None, dyn_kwargs=None):
                return self._call(node)
        return program.unsupported(f"Jinja's {type(node).__name__} expression at line {node.lineno}")

    def items(self, node: nodes.Node | None) -> int:
        """Compiles a value that is only iterated over, once. There a tuple, a range or a generator acts as a list."""
        program = self._program
        match node:
            case nodes.Tuple(items=items):
                return program.collect(Kind.LIST, self._values(items))
            case nodes.Call(node=nodes.Name(name="range"), kwargs=[], dyn_args=None, dyn_kwargs=None) if (
                1 <= len(node.args) <= 3 and not self._assigned["range"]
            ):
                # The start is 0 and the step is 1, unless they are given.
                start = program.constant(0)
                bounds = self._values(node.args)
                if len(bounds) == 1:
                    bounds.insert(0, start)
                bounds.append(program.constant(1))
                return program.node(Op.RANGE, *bounds[:3])
            case nodes.Filter(name="reverse", args=[], kwargs=[]):
                ends = program.collect(Kind.LIST, [NOTHING, NOTHING])
                return program.node(Op.SLICE, self.value(node.node), ends, program.constant(-1))
            case nodes.Filter(name="map", args=[], kwargs=[nodes.Keyword(key="attribute")]):
                return self._each(node, program.constant(True), self._item_field(node.kwargs[0].value))
            case nodes.Filter(kwargs=[], dyn_args=None, dyn_kwargs=None) if node.name in _SELECTIONS:
                return self._selection(node)
        return self.value(node)

    def _values(self, expressions: list[nodes.Expr]) -> list[int]:
        return [self.value(expression) for expression in expressions]

    def _part(self, node: nodes.Getattr | nodes.Getitem) -> int:
        program = self._program
        match node:
            case nodes.Getattr(node=nodes.Name(name="loop"), attr=name) if self.in_loop:
                return self._loop_field(name)
            case nodes.Getattr(attr=name):
                if hasattr(dict, name):
                    return program.unsupported(f"the attribute {name}")
                return self._field(self.value(node.node), nodes.Const(name))
            case nodes.Getitem(arg=nodes.Slice() as part):
                ends = program.collect(Kind.LIST, [self.value(part.start), self.value(part.stop)])
                return program.node(Op.SLICE, self.value(node.node), ends, self.value(part.step))
        return self._field(self.value(node.node), node.arg)

    def _field(self, container: int, key: nodes.Expr) -> int:
        name = str(key.value) if isinstance(key, nodes.Const) else None
        if name is not None and name.startswith("_"):
            return self._program.unsupported(f"the private name {name}")
        may_be_method = name is None or any(hasattr(kind, name) for kind in (dict, list, str, int))
        return self._program.node(Op.ITEM, container, self.value(key), value=may_be_method)

    def _item_field(self, key: nodes.Expr) -> int:
        if isinstance(key, nodes.Const) and str(key.value).isidentifier():
            return self._field(self._program.variable(ITEM), key)
        return self._program.unsupported("a filter's attribute that is not a plain name")

    def _loop_field(self, name: str) -> int:
        program = self._program
        items = program.variable(LOOP_ITEMS)
        index = program.variable(LOOP_INDEX)
        one = program.constant(1)
        node = program.node
        length = program.node(Op.LENGTH, items)
        fields: dict[str, Callable[[], int]] = {
            "index0": lambda: index,
            "index": lambda: node(Op.ADD, index, one),
            "length": lambda: length,
            "revindex": lambda: node(Op.SUBTRACT, length, index),
            "revindex0": lambda: node(Op.SUBTRACT, fields["revindex"](), one),
            "first": lambda: node(Op.NOT, index),
            "last": lambda: node(Op.EQUAL, fields["index"](), length),
            "nextitem": lambda: node(Op.ITEM, items, fields["index"]()),
            "previtem": lambda: node(
                Op.CHOOSE, index, node(Op.ITEM, items, node(Op.SUBTRACT, index, one)), program.undefined()
            ),
        }
        return fields[name]() if name in fields else program.unsupported(f"loop.{name}")

    def _selection(self, node: nodes.Filter) -> int:
        program = self._program
        arguments = list(node.args)
        by_field = node.name.endswith("attr")
        if by_field and not arguments:
            return program.unsupported(f"{node.name} without an attribute")
        test = self._item_field(arguments.pop(0)) if by_field else program.variable(ITEM)
        match arguments:
            case [nodes.Const(value=str(name)), *rest]:
                test = jinja_builtins.apply_test(program, name, test, self._values(rest))
            case [_, *_]:
                return program.unsupported(f"{node.name} with a computed test")
        keep = program.node(Op.NOT, test) if node.name.startswith("reject") else test
        return self._each(node, keep, program.variable(ITEM))

    def _each(self, node: nodes.Filter, keep: int, result: int) -> int:
        # These filters take any false value, such as None, for an empty list.
        items = self._program.node(Op.OR, self.items(node.node), self._program.undefined())
        return self._program.select(items, keep, result)

    def _filter(self, node: nodes.Filter) -> int:
        operand = self.items(node.node) if node.name in ("list", "join", "first") else self.value(node.node)
        arguments = self._values(node.args)
        match node.name, node.kwargs:
            case "default" | "d", [nodes.Keyword(key="boolean")] if len(arguments) == 1:
                arguments.append(self.value(node.kwargs[0].value))
            case _, [_, *_]:
                return self._program.unsupported(f"the filter {node.name} with named arguments")
        return jinja_builtins.apply_filter(self._program, node.name, operand, arguments)

    def _call(self, node: nodes.Call) -> int:
        program = self._program
        match node.node, node.args, node.kwargs:
            case nodes.Name(name=name), _, _ if name in self._macros:
                return self._call_macro(self._macros[name], node)
            case nodes.Name(name=name), _, _ if self._assigned[name]:
                return program.unsupported(f"a call to the variable {name}")
            case nodes.Name(name="raise_exception"), [message], []:
                return program.node(Op.RAISE, program.node(Op.TEXT, self.value(message)))
            case nodes.Name(name="strftime_now"), [pattern], []:
                return program.node(Op.DATE, self.value(pattern))
            case nodes.Name(name="namespace" | "dict" as name), [], fields if all(f.key[0] != "_" for f in fields):
                rows = [row for field in fields for row in (program.constant(field.key), self.value(field.value))]
                return program.collect(Kind.DICT if name == "dict" else Kind.NAMESPACE, rows)
            case nodes.Getattr(node=owner, attr=name), arguments, []:
                return jinja_builtins.apply_method(program, name, self.value(owner), self._values(arguments))
            case nodes.Name(name=name) | nodes.Getattr(attr=name), _, _:
                return program.unsupported(f"this call to {name}()")
        return program.unsupported("a call to a computed function")

    def _call_macro(self, macro: nodes.Macro, call: nodes.Call) -> int:
        program = self._program
        names = [parameter.name for parameter in macro.args]
        named = {keyword.key: keyword.value for keyword in call.kwargs}
        if len(call.args) > len(names) or not set(named) <= set(names[len(call.args) :]):
            return program.unsupported(f"a call to {macro.name}() with arguments that it does not declare")
        positional = dict(zip(names, call.args, strict=False))
        rows = {name: self.value(given) for name, given in (positional | named).items()}
        defaults = dict(zip(reversed(names), reversed(macro.defaults), strict=False))
        for name in names[len(call.args) :]:
            if name not in rows:
                rows[name] = self._default(defaults.get(name))
        parameters = program.chain([program.assign(name, row) for name, row in rows.items()])
        return program.node(Op.CALL, program.variable(macro.name), parameters)

    def _default(self, default: nodes.Expr | None) -> int:
        if default is None:
            return self._program.undefined()
        if isinstance(default, nodes.Name) or default.find(nodes.Name):
            return self._program.unsupported("a macro's default that depends on a variable")
        return self.value(default)


def _are_distinct_constants(keys: list[nodes.Expr]) -> bool:
    return len({key.value for key in keys if isinstance(key, nodes.Const)}) == len(keys)
