"""The public declarations of the Swift package, read from its sources, since no Swift compiler is at hand."""

import re
from pathlib import Path

import gorgon

# A declaration ends at its body or with its line, but its parameters may take several lines.
_TOKEN = re.compile(r"(?P<declaration>\b(?:public|case) (?:\([^()]*(?:\([^()]*\)[^()]*)*\)|[^{}\n])*)|[{}]")
_TYPE = re.compile(r"public (?:final )?(?P<kind>class|struct|enum) (?P<name>\w+)(?:: (?P<supertypes>.*))?")
_COMMENT_OR_STRING = re.compile(r'//.*|"(?:\\.|[^"\\\n])*"')


def observe(release):
    facts = set()
    for path in Path(gorgon.__file__).parent.rglob("*.swift"):
        facts |= _declarations(_COMMENT_OR_STRING.sub("", path.read_text(encoding="utf-8")))
    return facts


def _declarations(source):
    facts = set()
    scopes = [""]  # for each open brace, the public type that it belongs to, or None
    opening = None  # the type that the next brace belongs to
    for token in _TOKEN.finditer(source):
        scope = scopes[-1]
        if token[0] == "{":
            scopes.append(opening)
            opening = None
        elif token[0] == "}":
            scopes.pop()
        elif scope is not None:
            declaration = " ".join(token[0].split()).replace("( ", "(").replace(" )", ")")
            if declared := _TYPE.fullmatch(declaration):
                opening = f"{scope}.{declared['name']}".lstrip(".")
                facts.add(f"public {declared['kind']} {opening}")
                facts |= {f"{opening} is {name}" for name in re.findall(r"(?<![@\w])\w+", declared["supertypes"] or "")}
            elif declaration.startswith("case "):
                # A case's place sets its raw value.
                cases = declaration.removeprefix("case ").split(", ")
                facts |= {f"{scope}: case {index} is {case}" for index, case in enumerate(cases)}
            else:
                facts.add(f"{scope}: {declaration}")
    return facts
