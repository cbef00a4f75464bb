"""A schema that is not strict loses only what cannot be enforced. jsonschema judges what is valid.

zod_schemas.jsonl holds what zod 4.6.7 and zod-to-json-schema 3.25.2 wrote for `z.object({it: TYPE})`.
"""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
from typing import Annotated, Literal
from unittest import mock

import jsonschema
import llguidance
import pydantic
import pytest

from gorgon import GorgonError
from gorgon.protocol.request import Function
from gorgon.protocol.tools import enforceable
from gorgon.runtime.text import relaxing
from gorgon.runtime.text.relaxing import relaxed, schema_error
from gorgon.runtime.text.subschemas import KEYWORDS, MAX_SCHEMA_SIZE
from tests.protocol.random_schemas import RandomSchemas
from tests.protocol.scripted import Forbidden, ScriptedModel
from tests.protocol.templates import FAMILIES
from tests.protocol.test_tool_order import call
from tests.support.server import user

INTEGER = {"type": "integer"}
UUID = "123e4567-e89b-42d3-a456-426614174000"
OTHER_TOOL = {"function": {"name": "other", "parameters": {"properties": {"n": INTEGER}}}}


@pytest.fixture(scope="module")
def model(tiny_folder, tmp_path_factory):
    model = ScriptedModel(FAMILIES["qwen"], tiny_folder, tmp_path_factory.mktemp("json"))
    model.context_window_size = 10_000_000
    return model


@pytest.fixture(scope="module")
def tagging(tiny_folder, tmp_path_factory):
    """A model that writes each argument in a tag."""
    return ScriptedModel(FAMILIES["qwen 3.5"], tiny_folder, tmp_path_factory.mktemp("tags"))


def as_call(model, schema, value, strict=False, others=(OTHER_TOOL,)):
    """Whether the value arrives as the arguments of a call."""
    tools = [*others, {"function": {"name": "faulty", "parameters": schema, "strict": strict}}]
    arguments = json.dumps(value, ensure_ascii=False)
    script = f'<tool_call>\n{{"name": "faulty", "arguments": {arguments}}}\n</tool_call></s>'
    try:
        return model.answer(script, tools=tools)[1] == [("faulty", arguments)]
    except Forbidden:
        return False


def as_answer(model, schema, value, strict=None, tools=None):
    """Whether the value arrives as the content."""
    response_format = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema, "strict": strict}}
    text = json.dumps(value, ensure_ascii=False)
    try:
        return model.answer(text + "</s>", tools=tools, response_format=response_format)[0] == text
    except Forbidden:
        return False


def holding(schema, **keywords):
    return {"type": "object", "properties": {"it": schema}, "required": ["it"], **keywords}


def linked(link):
    node = {"type": "object", "properties": {"n": INTEGER, "next": link}}
    return holding({"$ref": "#/$defs/node"}, **{"$defs": {"node": node}})


# Each schema, a value that must arrive, and one that what is left of the schema must still forbid.
FAULTS = {
    "look-ahead": ({"type": "string", "pattern": r"^(?=.*\d)\w+$", "maxLength": 4}, "abc1", "abcd1"),
    "word boundary": ({"type": "string", "pattern": r"\bcat\b", "minLength": 3}, "a cat", "a"),
    "unicode property": ({"type": "string", "pattern": r"^\p{Extended_Pictographic}+$"}, "🐍", "a"),
    "back-reference": ({"type": "string", "pattern": r"(a)\1"}, "aa", 1),
    "int64": ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 2**63 - 1, 1.5),
    "uint64": ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, 2**62, -1),
    "float64": ({"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}, 2.5, -1),
    "infinite bound": ({"type": "number", "minimum": 0, "maximum": float("inf")}, 2.5, -1),
    "null required": ({"type": "object", "properties": {"a": INTEGER}, "required": None}, {}, {"a": "1"}),
    "null keywords": (INTEGER | dict.fromkeys(["enum", "anyOf", "$ref", "minimum", "items"]), 1, "1"),
    "required in a property": (INTEGER | {"required": True, "maximum": 5}, 5, 6),
    "stale required": (holding(INTEGER, required=["it", "gone"], additionalProperties=False), {"it": 1}, {}),
    "unknown type": ({"type": "int", "maximum": 5}, 5, 6),
    "no schema": (holding("string"), {"it": "a"}, {}),
    "dangling reference": (INTEGER | {"$ref": "#/$defs/missing"}, 1, "1"),
    "reference to a file": (INTEGER | {"$ref": "other.json#/a"}, 1, "1"),
    "reference to itself": (INTEGER | {"$ref": "#/properties/it"}, 1, "1"),
    "contradiction": (INTEGER | {"minimum": 3, "maximum": 2}, 3, 2),
    "contradiction in parts": ({"allOf": [INTEGER, {"type": "string"}]}, 1, "1"),
    "overlapping patterns": (
        holding(INTEGER, patternProperties={"a": INTEGER, "b": INTEGER}, additionalProperties=False),
        {"it": 1, "ab": 2},
        {"it": "1"},
    ),
    "bad tuple": ({"type": "array", "prefixItems": 7, "items": False, "maxItems": 1}, [1], [1, 2]),
    "conditions": (INTEGER | {"if": {"minimum": 5}, "then": {"multipleOf": 5}, "not": {"const": 3}}, 10, "10"),
    "huge length": ({"type": "string", "minLength": 1, "maxLength": 2**63 - 1}, "a", ""),
}
LINKS = {
    "type": {"$ref": "#/$defs/node", "type": "object"},
    "unknown keyword": {"$ref": "#/$defs/node", "nullable": True, "deprecated": True},
    "constraint": {"$ref": "#/$defs/node", "required": ["n"]},
    "in a combination": {"allOf": [{"$ref": "#/$defs/node"}, {"required": ["n"]}]},
}


@pytest.mark.parametrize("arrives", [as_call, as_answer])
@pytest.mark.parametrize("name", FAULTS)
def test_only_the_fault_is_lost(model, arrives, name):
    schema, allowed, forbidden = FAULTS[name]
    schema = holding(schema, properties={"it": schema, "sound": {"type": "string", "pattern": "^a+$"}})
    assert arrives(model, schema, {"it": allowed, "sound": "aa"})
    assert not arrives(model, schema, {"it": forbidden})
    assert not arrives(model, schema, {"it": allowed, "sound": "b"})
    assert not arrives(model, schema, {"sound": "aa"})


@pytest.mark.parametrize("name", FAULTS)
def test_a_faulty_argument_arrives_in_its_tag(tagging, name):
    schema, allowed, _ = FAULTS[name]
    assert json.loads(call(tagging, holding(schema), {"it": allowed})) == {"it": allowed}
    assert call(tagging, holding(schema), {}) is None


@pytest.mark.parametrize("arrives", [as_call, as_answer])
@pytest.mark.parametrize("name", LINKS)
def test_a_recursive_reference_outlasts_its_sibling(model, arrives, name):
    schema = linked(LINKS[name])
    assert arrives(model, schema, {"it": {"n": 1, "next": {"n": 2, "next": {"n": 3}}}})
    assert not arrives(model, schema, {"it": {"n": 1, "next": {"n": 2, "next": {"n": "3"}}}})


def test_a_value_that_must_hold_itself_can_end(model):
    schema = linked({"$ref": "#/$defs/node"})
    schema["$defs"]["node"]["required"] = ["n", "next"]
    assert as_answer(model, schema, {"it": {"n": 1, "next": None}})
    assert not as_answer(model, schema, {"it": {"n": "1", "next": None}})


@pytest.mark.parametrize(
    ("root", "allowed", "forbidden"),
    [
        ({"required": None}, {}, {"it": "1"}),
        ({"required": ["it", "more"]}, {"more": [], "it": 1}, {"it": 1}),
        ({"required": ["it", "gone"], "additionalProperties": False}, {"it": 1}, {}),
        ({"type": "dict"}, {"it": 1}, {"it": 1, "more": 1}),
        ({"x-guidance": 7, "$schema": 7, "$id": 7, "$defs": 7}, {"it": 1}, {"it": "1"}),
    ],
)
def test_faults_in_a_tools_root(model, root, allowed, forbidden):
    assert as_call(model, holding(INTEGER) | root, allowed)
    assert not as_call(model, holding(INTEGER) | root, forbidden)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (FAULTS["look-ahead"][0], "look-ahead"),
        (FAULTS["int64"][0], "integer range"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "path"}, "format: path"),
        ({"type": "tree"}, "tree"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"properties": dict.fromkeys(map(str, range(MAX_SCHEMA_SIZE)), INTEGER)}, "3,000 subschemas"),
        ({"description": "long " * 200_000}, "1,000,000 characters"),
    ],
)
def test_a_strict_schema_is_refused_by_name(model, schema, cause):
    for arrives, place in ((as_call, "the schema of faulty"), (as_answer, "response_format")):
        with pytest.raises(GorgonError, match=f"{place} cannot be enforced: .*{cause}") as error:
            arrives(model, holding(schema), {"it": 1}, strict=True)
        assert "\n" not in str(error.value)
        assert arrives(model, holding(INTEGER), {"it": 1}, strict=True)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    pack: list["Pet"] = pydantic.Field(description="Who it lives with")


class Colour(enum.Enum):
    RED = "red"


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
PYDANTIC = {
    "set": (set[str], ["a", "b"], [1]),
    "frozen set": (frozenset[int], [1], ["1"]),
    "path": (pathlib.Path, "a/b.txt", 1),
    "UUID4": (pydantic.UUID4, UUID, "123"),
    "tagged union": (Pet, {"kind": "dog", "pack": [{"kind": "cat", "lives": 9}]}, {"kind": "cat", "pack": []}),
    "decimal": (decimal.Decimal, "1.5", []),
    "bounded decimal": (pydantic.condecimal(max_digits=5, decimal_places=2, ge=0), 1.5, -1),
    "fraction": (fractions.Fraction, "1/2", []),
    "bytes": (bytes, "abc", 1),
    "base64": (pydantic.Base64Str, "aGk=", 1),
    "secret": (pydantic.SecretStr, "a", 1),
    "address": (pydantic.IPvAnyAddress, "10.0.0.1", 1),
    "network": (ipaddress.IPv4Network, "10.0.0.0/8", 1),
    "url": (pydantic.HttpUrl, "https://example.org/a", "no url"),
    "regex": (re.Pattern, "a+", 1),
    "json": (pydantic.Json[list[int]], "[1]", [1]),
    "duration": (datetime.timedelta, "P1D", "a day"),
    "enum keys": (dict[Colour, int], {"red": 1}, {"red": "1"}),
    "bounded keys": (dict[pydantic.constr(max_length=2), int], {"ab": 1}, {"ab": "1"}),
    "int64": (pydantic.conint(ge=0, le=2**63 - 1), 7, -1),
}
ZOD = [json.loads(line) for line in pathlib.Path(__file__).with_name("zod_schemas.jsonl").read_text().splitlines()]


def check_library_schema(model, schema, valid, invalid):
    jsonschema.validators.validator_for(schema)(schema).validate({"it": valid})
    for arrives in (as_answer, as_call):
        assert arrives(model, schema, {"it": valid})
        assert not arrives(model, schema, {"it": invalid})


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_models_are_served(model, name):
    annotation, valid, invalid = PYDANTIC[name]
    holder = pydantic.create_model("Holder", it=(annotation, ...))
    holder.model_validate_json(json.dumps({"it": valid}))
    check_library_schema(model, holder.model_json_schema(), valid, invalid)


@pytest.mark.parametrize("case", ZOD, ids=lambda case: case["name"])
def test_zod_schemas_are_served(model, case):
    check_library_schema(model, case["schema"], case["valid"], case["invalid"])


def test_a_format_beside_tools_is_relaxed_too(model):
    schema = holding({"type": "array", "items": INTEGER, "uniqueItems": True})
    assert as_answer(model, schema, {"it": [1]}, tools=[OTHER_TOOL])
    assert not as_answer(model, schema, {"it": ["1"]}, tools=[OTHER_TOOL])


def subschemas_of(schema):
    found = [schema]
    for each in found:
        for keyword in ("properties", "patternProperties", "$defs"):
            found += each.get(keyword, {}).values()
        found += [*each.get("anyOf", ()), *each.get("allOf", ()), *each.get("prefixItems", ())]
        found += [each[keyword] for keyword in ("items", "additionalProperties") if isinstance(each.get(keyword), dict)]
    return found


# None of these changes which of the random values are valid.
UNENFORCEABLE = {
    "pattern": "(?!never)",
    "maximum": 2**64,
    "format": "path",
    "propertyNames": {"maxLength": 99},
    "dependentRequired": {"never": ["a"]},
    "$dynamicAnchor": "a",
}


@pytest.mark.parametrize("seed", range(3))
def test_random_schemas_keep_all_but_their_faults(model, seed):
    generator = random.Random(seed)
    schemas = RandomSchemas(generator)
    verdicts = []
    for _ in range(15):
        sound = schemas.parameters(plain=False)
        if schema_error(json.dumps(sound), lenient=True):
            continue
        faulty = json.loads(json.dumps(sound))
        for subschema in subschemas_of(faulty):
            if generator.random() < 0.4:
                subschema.setdefault(*generator.choice(list(UNENFORCEABLE.items())))
        for _ in range(3):
            value = schemas.value(sound)
            for arguments in (value, schemas.changed(value)):
                verdicts.append(jsonschema.Draft202012Validator(faulty).is_valid(arguments))
                assert as_call(model, faulty, arguments) == verdicts[-1], (faulty, arguments)
    assert min(verdicts.count(True), verdicts.count(False)) > 10


@pytest.mark.parametrize("seed", range(2))
def test_any_damage_leaves_a_schema_that_llguidance_takes(model, tagging, seed):
    generator = random.Random(seed)
    schemas = RandomSchemas(generator)
    junk = [None, True, False, -1, 2.5, 2**70, "", "#", "(", [], [7], [{}], ["a"], {}, {"a": 7}, {"$ref": "#"}]
    for _ in range(15):
        schema = json.loads(json.dumps(schemas.parameters(plain=bool(seed))))
        for subschema in subschemas_of(schema):
            if generator.random() < 0.3:
                subschema[generator.choice(KEYWORDS)] = generator.choice(junk)
        tools = [{"function": {"name": "f", "parameters": schema}}]
        assert (tagging if seed else model).answer("Hi</s>", tools=tools)[0] == "Hi", schema
        assert not schema_error(json.dumps(relaxed(schema)), lenient=False), schema


def chain(length):
    links = {str(number): holding({"$ref": f"#/$defs/{number + 1}"}, required=[]) for number in range(length)}
    return holding({"$ref": "#/$defs/0"}, **{"$defs": links})


def test_a_huge_schema_loses_its_depths(model):
    """llguidance would overflow a usual stack on the chain, and its cost is quadratic in the keys."""
    wide = {"type": "object", "properties": dict.fromkeys(map(str, range(5000)), INTEGER)}
    assert as_answer(model, chain(10_000), {"it": {"it": {}}})
    assert not as_answer(model, chain(10_000), {"it": {"it": 1}})
    assert as_call(model, chain(2000), {"it": {"it": {}}})
    for arrives in (as_call, as_answer):
        assert arrives(model, holding(wide), {"it": {"7": 7, "4999": "7"}})
        assert not arrives(model, holding(wide), {"it": {"7": "7"}})


@pytest.mark.parametrize("keywords", [{"pattern": "^(a{9999}){9999}$"}, {"minLength": 10**8}])
def test_only_a_vast_repetition_is_lost(keywords):
    modest = {"pattern": r"^\x{100001}?(\d{40}-){4}\d{40}$"}
    assert relaxed({"type": "string", **keywords}) == {"type": "string"}
    assert relaxed({"type": "string", **modest}) == {"type": "string", **modest}


def sized(name, count, strict=False):
    properties = {f"p{number}": INTEGER for number in range(count)}
    parameters = {"properties": {"it": {"type": "object", "properties": properties, "required": list(properties)}}}
    return Function(name=name, parameters=parameters, strict=strict)


def test_the_largest_tools_give_way_to_the_rest():
    functions = [sized("a", 2900), sized("b", 2900), sized("strict", 500, strict=True), sized("small", 50)]
    kept = [each.parameters["properties"]["it"] for each in enforceable.enforceable_functions(functions)]
    first, second, *others = (len(each["properties"]) for each in kept)
    assert 500 < first == second < 2900
    assert others == [500, 50]
    with pytest.raises(GorgonError, match=r"the schema of c .* too large together"):
        enforceable.enforceable_functions([sized(name, 2100, strict=True) for name in "abc"])
    mixed = [*(sized(name, 2100, strict=True) for name in "abc"), sized("d", 10)]
    assert len(enforceable.enforceable_functions(mixed, limited=False)) == 4


def test_tools_that_pass_the_lexers_limits_only_together_give_way(monkeypatch):
    def choosing(number, count):
        properties = {f"p{n}": {"enum": [f"{number} {n} {m} choices" for m in range(8)]} for n in range(count)}
        return Function(name=f"f{number}", parameters={"properties": properties})

    def enums(functions):
        return [json.dumps(each.parameters).count("enum") for each in enforceable.enforceable_functions(functions)]

    monkeypatch.setattr(relaxing, "_TRIAL_FUEL", 20_000)
    assert enums([choosing(0, 30)]) == [30]
    *large, small = enums([*(choosing(number, 30) for number in range(10)), choosing(10, 2)])
    assert max(large) < 30
    assert small == 2


def test_tools_whose_unions_multiply_lose_only_their_free_order(model):
    def either(number):
        return {"anyOf": [{"properties": {key: INTEGER}, "required": [key]} for key in (f"a{number}", f"b{number}")]}

    multiplying = {"allOf": list(map(either, range(6)))}
    others = [{"function": {"name": f"f{number}", "parameters": multiplying}} for number in range(40)]
    assert as_call(model, {"properties": {"a": INTEGER, "b": INTEGER}}, {"b": 1, "a": 2}, others=others)


@pytest.fixture
def compilations(monkeypatch):
    """Records each matcher that is built, and each grammar that is checked."""
    spy = mock.Mock(wraps=llguidance.LLMatcher)
    monkeypatch.setattr(llguidance, "LLMatcher", spy)
    return spy.mock_calls


def files(prefix):
    file = {"type": "string", "format": "path", "description": "A file to read. " * 4}
    schema = {"type": "object", "properties": {f"{prefix}{number}": file for number in range(300)}}
    assert len(json.dumps(schema)) > 35_000
    return schema


def test_64_choices_cost_the_compilations_of_one(plain, compilations):
    def cost(prefix, choices):
        compilations.clear()
        response_format = {"type": "json_object", "schema": files(prefix)}
        answer = plain.chat.completions.create(
            messages=user(), response_format=response_format, n=choices, max_tokens=2
        )
        assert [choice.message.content[0] for choice in answer.choices] == ["{"] * choices
        return len(compilations)

    cost("warm", 1)
    assert cost("a", 64) == cost("b", 1) > cost("b", 64) == 0


def test_an_agents_tools_are_compiled_for_its_first_turn_only(model, compilations):
    assert as_call(model, files("c"), {"c7": "a"})
    assert compilations
    compilations.clear()
    assert as_call(model, files("c"), {"c9": "a", "c1": "b"})
    assert not compilations


@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ({"type": "regex", "regex": "a" * 250_001}, "250,000 characters"),
        ({"type": "regex", "regex": r"\w" * 2001}, "2,000 Unicode classes"),
        ({"type": "grammar", "grammar": "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(1001))}, "1,000 rules"),
        ({"type": "grammar", "grammar": "".join(f'r{n}: "a" r{n + 1}\n' for n in range(10_000))}, "1,000 rules"),
        ({"type": "regex", "regex": "(b|(a{10000})){10000}"}, "100,000 times"),
        ({"type": "grammar", "grammar": 'root ::= ("a"{1000,2000}){1000}'}, "100,000 times"),
        ({"type": "json_object", "strict": True, "schema": {"items": {"const": 1}, "minItems": 10**8}}, "larger than"),
    ],
    ids=["long", "classes", "gbnf", "lark", "repeats", "gbnf repeats", "items"],
)
def test_a_huge_grammar_is_refused_before_it_is_compiled(model, compilations, response_format, cause):
    with pytest.raises(GorgonError, match=cause):
        model.answer("a</s>", tools=None, response_format=response_format)
    assert not compilations
    assert model.answer("a</s>", tools=None, response_format={"type": "regex", "regex": "a"})[0] == "a"
