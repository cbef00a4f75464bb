"""Makes dataclasses of stored JSON objects."""

import dataclasses
from typing import Any, TypeVar

_Record = TypeVar("_Record")


def field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def from_known_fields(kind: type[_Record], stored: dict[str, Any]) -> _Record:
    """Ignores other keys, which a later Gorgon may add without changing the format's version."""
    return kind(**{name: stored[name] for name in field_names(kind) if name in stored})
