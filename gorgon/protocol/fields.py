"""Checks a request's fields, and names the first that is wrong."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

from pydantic import BaseModel, GetCoreSchemaHandler, ValidationError, model_validator

from gorgon.errors import GorgonError
from gorgon.support.files import one_line

_MAX_FIELDS = 1024


class InvalidField(GorgonError):
    """A request refused because of the field that `param` names."""

    def __init__(self, param: str | None, message: str) -> None:
        super().__init__(message)
        self.param = param


def _fail_fast(schema: Any) -> None:
    """Makes each list and dict in a schema stop at its first invalid item. Describing thousands would hold the GIL."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)


class Fields(BaseModel):
    """An object in a request. A null field counts as absent."""

    ignored: ClassVar[frozenset[str]] = frozenset()  # `parse` drops these, since they cannot change the answer
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}  # it drops these if they have one of these values

    @classmethod
    def parse(cls, fields: Any) -> Self:
        wanted = {
            name: value
            for name, value in request_object(fields).items()
            if name not in cls.ignored and value not in cls.neutral.get(name, ())
        }
        try:
            return cls.model_validate(wanted)
        except ValidationError as error:
            raise _first_fault(error, fields) from None

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        schema = handler(source)
        _fail_fast(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if isinstance(given, BaseModel):  # such as a message from an earlier response
            given = given.model_dump()
        if not isinstance(given, Mapping):
            raise ValueError("give an object")
        if len(given) > _MAX_FIELDS:  # each unknown one would get an error of its own
            raise InvalidField(None, f"an object in the request has {len(given)} fields; give at most {_MAX_FIELDS}")
        return {name: value for name, value in given.items() if value is not None}


def request_object(fields: Any) -> Mapping[str, Any]:
    if not isinstance(fields, Mapping):
        raise InvalidField(None, f"the request is a {type(fields).__name__}; give a JSON object")
    return fields


def _first_fault(error: ValidationError, fields: Mapping[str, Any]) -> InvalidField:
    """Returns an error that names the first invalid field by its path, such as `messages[0].role`."""
    faults = error.errors(include_url=False)
    # A union reports once per member; the member that got furthest says most.
    of_first_field = [fault for fault in faults if fault["loc"][:1] == faults[0]["loc"][:1]]
    fault = max(of_first_field, key=lambda fault: len(fault["loc"]))
    path = ""
    value = cast(Any, fields)
    for step in fault["loc"]:
        if (
            isinstance(value, list | tuple) and isinstance(step, int) and 0 <= step < len(value)
        ):  # or it is a pair's key
            path = f"{path}[{step}]"
            value = value[step]
        elif isinstance(value, Mapping) and step in value:
            path = f"{path}.{step}"
            value = value[step]
    if fault["type"] == "missing":
        path += f".{fault['loc'][-1]}"
    if fault["type"].startswith("union_tag"):
        path += "." + fault["ctx"]["discriminator"].strip("'")
    path = one_line(path.removeprefix("."), 100)
    if fault["type"] in ("missing", "union_tag_not_found"):
        return InvalidField(path, f"{path} is missing; add it")
    if fault["type"] == "extra_forbidden":
        return InvalidField(path, f"{path} is not supported; leave it out")
    if fault["type"] == "union_tag_invalid":
        tag = one_line(repr(fault["ctx"]["tag"]), 60)
        return InvalidField(path, f"{path} is {tag}, which is not supported; give {fault['ctx']['expected_tags']}")
    reason = fault["msg"].removeprefix("Value error, ")
    return InvalidField(path, f"{path} is {one_line(repr(value), 60)}; {reason[0].lower()}{reason[1:]}")
