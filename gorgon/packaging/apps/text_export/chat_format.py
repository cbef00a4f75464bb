"""Compiles a chat template, for chats of roles and contents that await the assistant's answer."""

from collections.abc import Iterable
from typing import Any

from jinja2 import nodes

from gorgon.packaging.apps.text_export import unicode
from gorgon.packaging.apps.text_export.expressions import Expressions
from gorgon.packaging.apps.text_export.program import FIXED_VARIABLES, NOTHING, Op, TemplateProgram
from gorgon.packaging.apps.text_export.source import TokenizerSource
from gorgon.packaging.apps.text_export.table import MAX_VARIABLES, NotExportable, Table


def write_chat_format(table: Table, source: TokenizerSource) -> None:
    table.settings.variable_count = len(FIXED_VARIABLES)
    template = source.parse_template()
    if template is None:
        return
    program = TemplateProgram(table)
    context = {"tools": None, "documents": None, "add_generation_prompt": True, **source.named_tokens}
    _Statements(program, template).root(context)
    if len(program.variables) > MAX_VARIABLES:
        raise NotExportable(f"the chat template has more than {MAX_VARIABLES} variables")
    table.settings.variable_count = len(program.variables)
    table.settings.trim_class = table.character_class(unicode.python_spaces())


class _Statements:
    def __init__(self, program: TemplateProgram, template: nodes.Template) -> None:
        self._program = program
        self._template = template
        self._expressions = Expressions(program, template)
        self._changing_fields = {field.attr for field in template.find_all(nodes.NSRef)}
        self._at_top = True

    def root(self, context: dict[str, Any]) -> None:
        """Adds the whole template. Its root comes last."""
        program = self._program
        body = self._block(self._template.body)
        functions = self._template.environment.globals if self._template.environment else {}
        given = {name: program.constant(value) for name, value in context.items() if name in program.variables}
        # Calls to these are compiled directly; templates also ask whether they are defined.
        for name in sorted(program.variables.keys() & functions):
            given[name] = program.node(Op.MACRO, program.unsupported(f"the function {name}"))
        program.chain([*(program.assign(name, row) for name, row in given.items()), body])

    def _block(self, statements: Iterable[nodes.Node]) -> int:
        return self._program.chain([self._statement(statement) for statement in statements])

    def _inner_block(self, statements: Iterable[nodes.Node], is_loop: bool = False) -> int:
        was_at_top = self._at_top
        was_in_loop = self._expressions.in_loop
        self._at_top = False
        self._expressions.in_loop |= is_loop
        block = self._block(statements)
        self._at_top = was_at_top
        self._expressions.in_loop = was_in_loop
        return block

    def _statement(self, node: nodes.Node) -> int:
        program = self._program
        value = self._expressions.value
        match node:
            case nodes.Output():
                return program.chain([program.node(Op.WRITE, value(part)) for part in node.nodes])
            case nodes.If():
                otherwise = self._block(node.else_)
                for branch in reversed([node, *node.elif_]):
                    otherwise = program.node(Op.IF, value(branch.test), self._block(branch.body), otherwise)
                return otherwise
            case nodes.For(target=nodes.Name(name=name), recursive=False):
                return self._loop(node, name)
            case nodes.Break():
                return program.node(Op.BREAK)
            case nodes.Continue():
                return program.node(Op.CONTINUE)
            case nodes.Assign():
                return self._assignment(node.target, value(node.node))
            case nodes.AssignBlock(filter=None):
                return self._assignment(node.target, program.node(Op.CAPTURE, self._inner_block(node.body)))
            case nodes.Scope():
                return program.node(Op.WRITE, program.node(Op.CAPTURE, self._inner_block(node.body)))
            case nodes.Macro() if self._at_top:
                return program.assign(node.name, program.node(Op.MACRO, self._inner_block(node.body)))
        return program.unsupported(f"Jinja's {type(node).__name__} statement at line {node.lineno}")

    def _assignment(self, target: nodes.Expr, row: int) -> int:
        program = self._program
        match target:
            case nodes.Name():
                return program.assign(target.name, row)
            case nodes.NSRef() if not target.attr.startswith("_"):
                return program.node(Op.SET_FIELD, program.variable(target.name), program.constant(target.attr), row)
        return program.unsupported(f"the assignment at line {target.lineno}")

    def _loop(self, node: nodes.For, name: str) -> int:
        program = self._program
        items = self._expressions.items(node.iter)
        body = self._inner_block(node.body, is_loop=True)
        if node.test is not None:
            # Jinja filters as it goes, so the filter may see what the body has put in a namespace.
            test = self._expressions.value(node.test)
            if not node.else_ and all(used.name != "loop" for used in node.find_all(nodes.Name)):
                body = program.node(Op.IF, test, body, NOTHING)
            elif self._may_change(node.test):
                return program.unsupported(f"the loop's filter at line {node.lineno}")
            else:
                items = program.select(items, test, program.variable(name), name)
        return program.node(Op.FOR, items, body, self._inner_block(node.else_), value=program.slot(name))

    def _may_change(self, expression: nodes.Node) -> bool:
        for part in [expression, *expression.find_all(nodes.Expr)]:
            match part:
                case nodes.Getattr(attr=name) | nodes.Const(value=name) if name in self._changing_fields:
                    return True
                case nodes.Call(node=nodes.Name()):
                    return True
        return False
