"""Checks of a user's arguments, with errors that name the argument and what it may be."""

import math
import numbers
from typing import Any

from gorgon.errors import GorgonError


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise GorgonError(f"{name} is {value!r}; give one of {', '.join(choices)}")


def check_number(name: str, value: Any, kind: type, lowest: float, highest: float = math.inf) -> Any:
    """Returns the value as a plain `kind`, which is int or float. A bool is not a number here."""
    family = numbers.Integral if kind is int else numbers.Real
    is_number = isinstance(value, family) and not isinstance(value, bool)
    if is_number and lowest <= value <= highest:
        return kind(value)
    wanted = "an integer" if kind is int else "a number"
    if lowest > -math.inf:
        wanted += f" from {lowest:g}"
    if highest < math.inf:
        wanted += f" to {highest:g}"
    raise GorgonError(f"{name} is {value!r}; give {wanted}")
