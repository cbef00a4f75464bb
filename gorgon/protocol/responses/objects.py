"""What the objects of the Responses API share: a `type` that tells them apart, and an id."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any

from pydantic import PlainValidator, StrictStr, field_validator

from gorgon.protocol.fields import Fields


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def by_type(
    models: Mapping[str, type[Fields]], cure: str, implied: Callable[[Mapping[str, Any]], str] | None = None
) -> PlainValidator:
    """Returns a validator that picks an object's model by its `type`, and refuses any other type with `cure`.

    `implied` gives the type of an object that names none.
    """

    class Typed(Fields):
        type: StrictStr

        @field_validator("type")
        @classmethod
        def _known(cls, kind: str) -> str:
            if kind not in models:
                raise ValueError(cure)
            return kind

    def validate(given: Any) -> Fields:
        if implied and isinstance(given, Mapping) and given.get("type") is None:
            given = {**given, "type": implied(given)}
        return models[Typed.model_validate(given).type].model_validate(given)

    return PlainValidator(validate)
