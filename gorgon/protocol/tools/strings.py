"""A schema's strings and constants where they are not written as JSON, so that `%json` cannot hold them."""

import json
from contextlib import suppress
from typing import Any

from gorgon.protocol.tools.json_rules import pattern_search, plain_rule
from gorgon.protocol.tools.notation import CONSTANTS, JSON_CONSTANTS
from gorgon.protocol.tools.schema import OnlyInOrder, Parts, scalar_schema

_DATE = r"[0-9]{4}-(02-(0[1-9]|[12][0-9])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|(0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01]))"
_MINUTE = r"([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_MINUTE}:([0-5][0-9]|60)(\.[0-9]+)?([zZ]|[+-]{_MINUTE})"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def admits(parts: Parts, **keywords: Any) -> bool:
    """Returns whether a value that is no array or object can satisfy both the parts and the keywords."""
    schema = scalar_schema([*parts, keywords])
    with suppress(OnlyInOrder):
        return bool(schema and plain_rule(schema))
    return False


def constants(parts: Parts) -> list[str]:
    """Returns each spelling of true, false and null that the parts allow."""
    allowed = [text for text in JSON_CONSTANTS if admits(parts, const=json.loads(text))]
    return [text for text, meaning in CONSTANTS.items() if meaning in allowed]


def choices(parts: Parts) -> list[str] | None:
    """Returns the strings that a `const` or an `enum` leaves, or None if there is neither."""
    lists = [[part["const"]] if "const" in part else part["enum"] for part in parts if part.keys() & {"const", "enum"}]
    if not lists:
        return None
    strings = [choice for choice in lists[0] if isinstance(choice, str)]
    if len(parts) == 1 and parts[0].keys() in ({"enum"}, {"type", "enum"}):  # the usual case needs no check
        return strings
    return [choice for choice in strings if admits(parts, const=choice)]


def lengths(parts: Parts) -> str:
    """Returns the quantifier for the number of characters."""
    shortest = max((int(part.get("minLength", 0)) for part in parts), default=0)
    longest = min((int(part["maxLength"]) for part in parts if "maxLength" in part), default="")
    return f"{{{shortest},{longest}}}"


def shapes(parts: Parts) -> list[str]:
    """Returns a terminal for each pattern and format that can be enforced."""
    terminals = [f"/{_FORMATS[part['format']]}/" for part in parts if part.get("format") in _FORMATS]
    for part in parts:
        if "pattern" in part:
            with suppress(OnlyInOrder):
                terminals.append(pattern_search(part["pattern"]))
    return terminals


def is_enforceable(parts: Parts) -> bool:
    return len(shapes(parts)) == sum(len(part.keys() & {"pattern", "format"}) for part in parts)


def shuns_quotes(parts: Parts) -> bool:
    """Returns whether it is certain that no allowed string starts with a quote."""
    if (listed := choices(parts)) is not None:
        return not any(choice.startswith('"') for choice in listed)
    return any(part.get("format") in _FORMATS for part in parts)


def is_free(parts: Parts) -> bool:
    """Returns whether each start of an allowed string is allowed too."""
    return not any(part.keys() & {"pattern", "format", "minLength", "const", "enum"} for part in parts)


def terminal(parts: Parts, character: str = "(?s:.)") -> str:
    """Returns the terminal for the strings of a schema without `choices`."""
    return " & ".join([f"/{character}{lengths(parts)}/", *shapes(parts)])
