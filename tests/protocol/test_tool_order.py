"""A call's arguments come in any order, unless its function is strict. jsonschema judges what is valid."""

import itertools
import json
import random
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from gorgon import GorgonError
from gorgon.protocol.answer_grammar import answer_grammar
from gorgon.protocol.answer_plan import AnswerPlan
from gorgon.protocol.api import Chat
from gorgon.protocol.request import Function
from gorgon.protocol.tools.enforceable import enforceable_functions
from gorgon.protocol.tools.formats import ID, NAME
from gorgon.protocol.tools.parameters import parameters_of
from gorgon.protocol.tools.support import tool_support
from gorgon.runtime.text.chat_prompt import Place
from gorgon.runtime.text.grammar import Grammars
from gorgon.runtime.text.turn_layout import TurnLayout
from tests.protocol.random_schemas import RandomSchemas
from tests.protocol.scripted import Forbidden, ScriptedModel
from tests.protocol.templates import FAMILIES
from tests.support.server import user
from tests.support.trees import PROMPT, drafted, random_tree

INTEGER = {"type": "integer"}
READ = {
    "type": "object",
    "properties": {"path": {"type": "string"}, "start": INTEGER, "count": INTEGER},
    "required": ["path"],
}
SPAN = {"type": "object", "properties": {"start": INTEGER, "count": INTEGER}, "additionalProperties": False}
BACKWARDS = {"count": 2, "start": 1}


@pytest.fixture(scope="module")
def scripted(tiny_folder, tmp_path_factory):
    def make(family):
        model = ScriptedModel(FAMILIES[family], tiny_folder, tmp_path_factory.mktemp("family"))
        model.context_window_size = 100_000
        return model

    return make


@pytest.fixture(scope="module", params=["qwen", "qwen 3.5"])
def model(request, scripted):
    """One model that writes JSON, and one that writes tags."""
    return scripted(request.param)


def tags_of(parameters):
    return parameters_of(*enforceable_functions([Function(name="f", parameters=parameters)])) or {}


def script(model, parameters, pairs):
    """The call of `f` with these (name, value) pairs, as the model writes it."""
    form = tool_support(model.tokenizer, [Function(name="f", parameters=parameters)]).format
    if not form.tags:
        members = (json.dumps({name: value}, ensure_ascii=False)[1:-1] for name, value in pairs)
        body = "{" + ", ".join(members) + "}"
    else:
        tags = tags_of(parameters)
        body = ""
        for name, value in pairs:
            is_bare = name in tags and tags[name].bare and isinstance(value, str)
            body += f"<parameter={name}>\n{value if is_bare else json.dumps(value, ensure_ascii=False)}\n</parameter>\n"
    call = form.heads[0].replace(NAME, "f").replace(ID, "x") + body + form.tails[-1]
    return form.markers[0] + form.opening + call + form.closing + "</s>"


def call(model, parameters, arguments, strict=False):
    """The text of the arguments that a client gets, streamed or not, or None if the grammar forbids them."""
    pairs = arguments.items() if isinstance(arguments, dict) else arguments
    tools = [{"function": {"name": "f", "parameters": parameters, "strict": strict}}]
    try:
        _, [(_, text)], reason = model.answer(script(model, parameters, pairs), tools=tools)
    except Forbidden:
        return None
    assert reason == "tool_calls"
    return text


def arrives(model, parameters, arguments, strict=False):
    jsonschema.validate(arguments, parameters)
    return call(model, parameters, arguments, strict) == json.dumps(arguments, ensure_ascii=False)


def holding(schema, **keywords):
    return {"type": "object", "properties": {"it": schema}, **keywords}


@pytest.mark.parametrize("family", FAMILIES)
def test_arguments_come_in_any_order_unless_strict(scripted, family):
    model = scripted(family)
    declared = (("path", "a.txt"), ("start", 1), ("count", 2))
    for pairs in itertools.permutations(declared):
        assert arrives(model, READ, dict(pairs))
        assert arrives(model, READ, dict(pairs), strict=True) == (pairs == declared)


def test_wrong_arguments_are_forbidden_in_any_order(model):
    path = ("path", "a.txt")
    count = ("count", 2)
    assert arrives(model, READ, dict([count, path]))
    for wrong in ([], [count], [count, path, count], [path, count, path], [("count", "2"), path], [("end", 1), path]):
        assert call(model, READ, wrong) is None


def test_a_strict_function_keeps_the_order_of_nested_keys(model):
    assert arrives(model, holding(SPAN), {"it": {"start": 1, "count": 2}}, strict=True)
    assert not arrives(model, holding(SPAN), {"it": BACKWARDS}, strict=True)


NESTED = {
    "property": (holding(SPAN), BACKWARDS),
    "items": (holding({"type": "array", "items": SPAN, "maxItems": 2**53}), [BACKWARDS, {}, BACKWARDS]),
    "old tuple": (
        holding({"items": [INTEGER, SPAN]}, **{"$schema": "http://json-schema.org/draft-07/schema#"}),
        [1, BACKWARDS],
    ),
    "nullable": (holding(SPAN | {"type": ["object", "null"]}), BACKWARDS),
    "no type": (holding({"properties": SPAN["properties"]}), BACKWARDS),
    "beside any object": (holding({"anyOf": [{"additionalProperties": {"type": "null"}}, SPAN]}), BACKWARDS),
    "one of two keys": (holding(SPAN | {"anyOf": [{"required": ["start"]}, {"required": ["count"]}]}), BACKWARDS),
    "record": (holding({"type": "object", "additionalProperties": SPAN}), {"x": BACKWARDS, "y": BACKWARDS}),
    "pattern": (holding({"patternProperties": {"^[a-z/]+$": SPAN}}), {"x/y": BACKWARDS, "X": 1}),
    "escaped key": (holding({"patternProperties": {"^(.*)$": SPAN}}), {"C:\\a": BACKWARDS}),
    "long record": (
        holding({"additionalProperties": SPAN, "minProperties": 1}),
        {str(key): {} for key in range(700)} | {"x": BACKWARDS},
    ),
    "at least one": (holding(SPAN | {"minProperties": 1}), BACKWARDS),
    "wrapped": (holding({"allOf": [{"$ref": "#/definitions/a~1b%20c"}]}, definitions={"a/b c": SPAN}), BACKWARDS),
    "root": (holding({"anyOf": [SPAN, {"$ref": "#"}]}, additionalProperties=False), {"it": {"it": BACKWARDS}}),
    "pointer": (
        holding({"anyOf": [SPAN, {"type": "array", "items": {"$ref": "#/properties/it/anyOf/0"}}]}),
        [BACKWARDS],
    ),
    "odd names": (holding({"properties": {'"\\': INTEGER, "🐍\n": INTEGER}}), {"🐍\n": 1, '"\\': 2}),
    "unenforced keywords": (holding({"type": "array", "items": SPAN, "uniqueItems": True}), [BACKWARDS]),
}


@pytest.mark.parametrize("name", NESTED)
def test_nested_keys_come_in_any_order(model, name):
    parameters, value = NESTED[name]
    assert arrives(model, parameters, {"it": value})
    wrong = json.loads(json.dumps(value).replace(": 2", ': "2"'))
    assert not jsonschema.validators.validator_for(parameters)(parameters).is_valid({"it": wrong})
    assert call(model, parameters, {"it": wrong}) is None


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]
    start: int = 0
    count: int | None = None


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    label: str = ""
    children: list["Leaf | Branch"]


class Bud(pydantic.BaseModel):
    kind: Literal["bud"]


class Plant(pydantic.BaseModel):
    tree: Branch = pydantic.Field(description="What to plant")
    named: dict[str, Annotated[Leaf | Bud, pydantic.Field(discriminator="kind")]] = {}


def test_a_recursive_pydantic_model_is_written_backwards(model):
    leaf = BACKWARDS | {"kind": "leaf"}
    tree = {"children": [leaf, {"children": [leaf], "kind": "branch"}], "label": "top", "kind": "branch"}
    assert arrives(model, Plant.model_json_schema(), {"named": {"x": leaf}, "tree": tree})
    for wrong in (BACKWARDS, BACKWARDS | {"kind": "branch"}):
        assert call(model, Plant.model_json_schema(), {"tree": tree | {"children": [wrong]}}) is None


def test_undeclared_keys(model):
    invited = READ | {"additionalProperties": {"type": "boolean"}}
    assert arrives(model, invited, {"all": True, "count": 2, "paths": False, "path": "a", "star": True})
    for wrong in ({"all": 1, "path": "a"}, {"count": True, "path": "a"}, {"all": True}):
        assert call(model, invited, wrong) is None
    repeated = [("a,", [1, {"a": "}"}]), ("path", "a"), ("a,", [2, {"b": ","}]), ("count", 2), ("a,", 3)]
    first = {"a,": [1, {"a": "}"}], "path": "a", "count": 2}
    assert call(model, READ | {"additionalProperties": True}, repeated) == json.dumps(first)
    # Keys that a schema merely does not forbid wait for the required ones.
    assert arrives(model, holding(READ), {"it": {"count": 2, "path": "a", "all": 1, "start": 1}})
    assert not arrives(model, holding(READ), {"it": {"Path": "a", "path": "a"}})


def wide(count, required):
    properties = {f"p{number}": {"type": "integer", "minimum": number} for number in range(count)}
    return {"type": "object", "properties": properties, "required": list(properties)[:required]}


@pytest.mark.parametrize(("count", "required"), [(60, 30), (64, 0), (64, 64), (65, 64), (600, 10)])
def test_many_arguments_in_any_order(model, count, required):
    parameters = wide(count, required)
    pairs = [(f"p{number}", number) for number in range(count) if number < 70 or number % 50 == 49]
    random.Random(0).shuffle(pairs)
    assert arrives(model, parameters, dict(pairs))
    last = f"p{count - 1}"
    assert call(model, parameters, dict(pairs) | {last: 0}) is None
    assert call(model, parameters, [*pairs, ("p0", 1)]) is None
    assert call(model, parameters, [*pairs, (last, count)]) == (json.dumps(dict(pairs)) if count > 64 else None)
    if required:
        assert call(model, parameters, [pair for pair in pairs if pair[0] != f"p{required - 1}"]) is None


def test_more_required_arguments_than_bits_come_in_blocks(model):
    parameters = wide(140, 130)
    numbers = [139, *range(63, -1, -1), 138, *range(127, 63, -1), 129, 135, 128, 130]
    assert arrives(model, parameters, {f"p{number}": number for number in numbers})
    for missing in (0, 64, 129):
        assert call(model, parameters, {f"p{number}": number for number in numbers if number != missing}) is None


def chain(length):
    links = {f"d{number}": holding({"$ref": f"#/$defs/d{number + 1}"}) for number in range(length)}
    return {"$defs": links | {f"d{length}": SPAN}, "$ref": "#/$defs/d0"}


UNUSUAL = {
    "anchor": (holding({"$ref": "#span"}, **{"$defs": {"span": SPAN | {"$anchor": "span"}}}), {"it": {"count": 2}}),
    "inner id": (
        holding({"$id": "urn:inner", "$defs": {"n": INTEGER}, **holding({"$ref": "#/$defs/n"})}),
        {"it": {"it": 1}},
    ),
    "inner anchors": (holding({"patternProperties": {"(^a|^b)": SPAN}}), {"it": {"a": {"count": 2}}}),
    "too many keys": (
        {"properties": {str(name): {} for name in range(2500)}, "required": [str(name) for name in range(2500)]},
        {str(name): 0 for name in range(2500)},
    ),
    "too many to count": (wide(70, 0) | {"maxProperties": 1}, {"p69": 69}),
    "wide union": (
        holding({"anyOf": [{"properties": {"a": {"const": n}}, "required": ["a"]} for n in range(600)]}),
        {"it": {"a": 599}},
    ),
    "many constants": (holding({"oneOf": [{"const": str(n)} for n in range(1000)]}), {"it": "999"}),
    "deep": (chain(300), {"it": {"it": {}}}),
    "impossible option": (holding({"enum": []}, additionalProperties=True), {"other": 1}),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_schemas_are_served(scripted, name):
    assert arrives(scripted("qwen"), *UNUSUAL[name])


@pytest.mark.parametrize(
    "schema", [{"type": "tree"}, {"properties": []}, {"$ref": "#/$defs/missing"}, {"anyOf": 1}, {"enum": []}, 7]
)
def test_a_bad_strict_schema_is_refused_in_one_line(model, schema):
    tools = [{"function": {"name": "f", "parameters": holding(schema, required=["it"]), "strict": True}}]
    with pytest.raises(GorgonError, match="the schema of f cannot be enforced") as error:
        Chat(model).completions.create(messages=user(), tools=tools)
    assert "\n" not in str(error.value)


def grammar(tokenizer, form, parameters):
    functions = enforceable_functions([Function(name="f", parameters=parameters)])
    plan = AnswerPlan(tokenizer, TurnLayout(), Place.REPLY, form, functions, must_call=True, parallel=False)
    return {"type": "grammar", "grammar": answer_grammar(plan)}


def is_json(value):
    try:
        json.loads(value)
    except (TypeError, ValueError):
        return False
    return True


def is_served(model, parameters):
    """Whether llguidance takes the schema as it stands. It refuses some that nothing satisfies."""
    schema = parameters | {"x-guidance": {"lenient": True}}
    try:
        return Grammars(model.tokenizer, model.tokenizer.size).compile({"type": "json_object", "schema": schema})
    except GorgonError:
        return False


@pytest.mark.parametrize("seed", range(3))
def test_random_arguments_arrive_exactly_if_they_are_valid(model, seed):
    schemas = RandomSchemas(random.Random(seed))
    verdicts = []
    for _ in range(25):
        parameters = schemas.parameters(plain=model.family is FAMILIES["qwen 3.5"])
        if not is_served(model, parameters):
            continue
        validator = jsonschema.Draft202012Validator(parameters)
        tags = tags_of(parameters)
        for _ in range(4):
            value = schemas.value(parameters)
            for arguments in (value, schemas.changed(value)):
                if any(tag.bare and not isinstance(arguments.get(name, ""), str) for name, tag in tags.items()):
                    continue  # in a tag, it would be a string
                if any(
                    tag.bare and tag.kinds != {"string"} and is_json(arguments.get(name)) for name, tag in tags.items()
                ):
                    continue  # and this string would be another value
                verdicts.append(validator.is_valid(arguments))
                expected = json.dumps(arguments, ensure_ascii=False) if verdicts[-1] else None
                assert call(model, parameters, arguments) == expected, (parameters, arguments)
    assert min(verdicts.count(True), verdicts.count(False)) > 20


def test_masks_survive_wrong_drafts_and_the_last_name_is_forced(model):
    form = tool_support(model.tokenizer, []).format
    parameters = READ | {"properties": READ["properties"] | {"span": SPAN}, "required": ["path", "start"]}
    right = {"span": BACKWARDS, "count": 2, "path": "a", "start": 1}
    wrong = {"span": {"start": 1}, "start": 1, "count": 2, "path": "a"}
    tokens, draft = (model.reference.encode(script(model, parameters, each.items())) for each in (right, wrong))
    grammars = Grammars(model.tokenizer, model.tokenizer.size)
    drafting, straight = (grammars.compile(grammar(model.tokenizer, form, parameters)) for _ in range(2))
    masks = np.zeros((2 * len(tokens) + len(draft), 16), np.int32)
    expected = np.zeros((len(tokens), 16), np.int32)
    for index, token in enumerate(tokens):
        straight.fill_masks([0], [-1], expected[index:])
        straight.advance([token])
    forced = []
    for index, token in enumerate(tokens[:-1]):
        # The tree has two chains: the wrong call's tokens from here on, and then the right one's.
        first = 1 + len(draft[index:])
        nodes = [0, *draft[index:], *tokens[index:-1]]
        parents = [0 if node == first else node - 1 for node in range(len(nodes))]
        assert drafting.fill_masks(nodes, parents, masks)
        assert (masks[[0, *range(first, len(nodes))]] == expected[index:]).all()
        forced.append(model.reference.decode(drafting.forced_tokens()))
        drafting.advance([token])
    assert any("start" in text for text in forced[len(forced) // 2 :])


def test_the_tiny_model_calls_in_many_orders_with_any_drafts(plain, model):
    form = tool_support(model.tokenizer, []).format
    flag = {"type": "boolean"}
    inner = {"type": "object", "properties": {"x": flag, "y": flag}, "additionalProperties": False}
    parameters = {"properties": {"a": flag, "b": inner, "c": flag}, "required": ["a", "b", "c"]}
    orders = set()
    for seed in range(6):
        options = {"response_format": grammar(plain.tokenizer, form, parameters), "temperature": 50, "seed": seed}
        expected = plain.generate(PROMPT, **options)
        generator = random.Random(seed)
        output = drafted(plain, lambda done: random_tree(expected.token_ids[done:], generator), **options)  # noqa: B023
        assert (output.token_ids, output.finish_reason) == (expected.token_ids, "stop")
        assert output.steps < expected.steps
        marks = [f"={name}>" if form.tags else f'"{name}"' for name in "abc"]
        assert [output.text.count(mark) for mark in marks] == [1, 1, 1]
        orders.add(tuple(sorted(marks, key=output.text.index)))
    assert len(orders) > 2
