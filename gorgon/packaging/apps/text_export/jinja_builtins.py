"""Jinja's tests and filters, and Python's methods, in terms of the runtime's operations. Arguments are rows."""

from gorgon.packaging.apps.text_export.program import ITEM, NOTHING, Kind, Op, TemplateProgram

_COLLECTIONS = (Kind.UNDEFINED, Kind.STRING, Kind.LIST, Kind.DICT)
_KIND_TESTS = {
    "defined": tuple(kind for kind in Kind if kind != Kind.UNDEFINED),
    "undefined": (Kind.UNDEFINED,),
    "none": (Kind.NONE,),
    "false": (Kind.FALSE,),
    "true": (Kind.TRUE,),
    "boolean": (Kind.FALSE, Kind.TRUE),
    "integer": (Kind.INTEGER,),
    "number": (Kind.FALSE, Kind.TRUE, Kind.INTEGER),
    "float": (),
    "string": (Kind.STRING,),
    "mapping": (Kind.DICT,),
    "iterable": _COLLECTIONS,
    "sequence": _COLLECTIONS,
}
# Each comparison's operation, whether its operands change places, and whether its result is negated.
_COMPARISONS = {
    name: recipe
    for names, recipe in {
        "eq == equalto": (Op.EQUAL, False, False),
        "ne !=": (Op.EQUAL, False, True),
        "lt < lessthan": (Op.LESS, False, False),
        "gt > greaterthan": (Op.LESS, True, False),
        "le <= lteq": (Op.LESS, True, True),
        "ge >= gteq": (Op.LESS, False, True),
        "in": (Op.IN, False, False),
        "notin": (Op.IN, False, True),
    }.items()
    for name in names.split()
}
_STRIPPED_ENDS = {"lstrip": 1, "rstrip": 2, "strip": 3}
_CAPITALS = {"lower": 0, "capitalize": 1, "upper": 3}


def apply_test(program: TemplateProgram, name: str, operand: int, arguments: list[int]) -> int:
    match name, arguments:
        case _, [] if name in _KIND_TESTS:
            return program.is_kind(operand, *_KIND_TESTS[name])
        case "odd" | "even", []:
            remainder = program.node(Op.MODULO, operand, program.constant(2))
            return program.node(Op.EQUAL, remainder, program.constant(int(name == "odd")))
        case _, [other] if name in _COMPARISONS:
            operation, swapped, negated = _COMPARISONS[name]
            operands = (other, operand) if swapped else (operand, other)
            result = program.node(operation, *operands)
            return program.node(Op.NOT, result) if negated else result
    return program.unsupported(f"the test {name}")


def apply_filter(program: TemplateProgram, name: str, operand: int, arguments: list[int]) -> int:
    def text(row: int) -> int:
        return program.node(Op.TEXT, row)

    match name, arguments:
        case "string", []:
            return text(operand)
        case "length" | "count", []:
            return program.node(Op.LENGTH, operand)
        case "list", []:
            return program.node(Op.LIST, operand)
        case "first" | "last", []:
            return program.node(Op.ITEM, program.node(Op.LIST, operand), program.constant(0 if name == "first" else -1))
        case "join", [] | [_]:
            return program.node(Op.JOIN, operand, text(arguments[0]) if arguments else program.constant(""))
        case "trim", [] | [_]:
            return apply_method(program, "strip", text(operand), arguments)
        case "replace", [old, new]:
            return apply_method(program, name, text(operand), [text(old), text(new)])
        case "lower" | "upper" | "capitalize", []:
            return apply_method(program, name, text(operand), [])
        case "default" | "d", [] | [_] | [_, _]:
            return _default(program, operand, *(arguments or [program.constant("")]))
    return program.unsupported(f"the filter {name}")


def apply_method(program: TemplateProgram, name: str, owner: int, arguments: list[int]) -> int:
    match name, arguments:
        case _, [] | [_] if name in _STRIPPED_ENDS:
            return program.node(Op.STRIP, owner, *arguments, value=_STRIPPED_ENDS[name])
        case _, [] if name in _CAPITALS:
            return program.node(Op.CASE, owner, value=_CAPITALS[name])
        case "startswith" | "endswith", [affix]:
            return program.node(Op.AFFIX, owner, affix, value=name == "endswith")
        case "split", [separator]:
            return program.node(Op.SPLIT, owner, separator, program.constant(-1))
        case "split", [separator, most]:
            return program.node(Op.SPLIT, owner, separator, most)
        case "replace", [old, new] | [old, new, _]:
            return program.node(Op.JOIN, apply_method(program, "split", owner, [old, *arguments[2:]]), new)
        case "get", [_] | [_, _]:
            return program.node(Op.GET, owner, *arguments)
    return program.unsupported(f"this call to {name}()")


def _default(program: TemplateProgram, operand: int, fallback: int, also_if_false: int = NOTHING) -> int:
    # Held in a list, so that each argument is evaluated exactly once.
    arguments = program.collect(Kind.LIST, [operand, fallback, also_if_false])
    operand, fallback, also_if_false = (
        program.node(Op.ITEM, program.variable(ITEM), program.constant(index)) for index in range(3)
    )
    is_false = program.node(Op.AND, also_if_false, program.node(Op.NOT, operand))
    is_missing = program.node(Op.OR, program.is_kind(operand, Kind.UNDEFINED), is_false)
    choice = program.node(Op.CHOOSE, is_missing, fallback, operand)
    chosen = program.select(program.collect(Kind.LIST, [arguments]), program.constant(True), choice)
    return program.node(Op.ITEM, chosen, program.constant(0))
