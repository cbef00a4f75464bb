"""The documented Python names, their signatures, and what an engine takes and gives."""

import asyncio
import inspect
import pkgutil
import tempfile
from operator import attrgetter
from pathlib import Path

from gorgon import AsyncEngine, Engine
from tests.release.surface import requests

_ENGINE_METHODS = ("generate", "stream", "generate_many", "logits", "features", "statistics", "close")
_ASSEMBLY_METHODS = (
    "build",
    "attention_biases",
    "mlp",
    "norm",
    "attention",
    "rope",
    "mixer",
    "caches",
    "layer",
    "decoder",
)
_ASSEMBLY_ATTRIBUTES = ("layer_kinds", "norm_offset", "head_norms", "gated_attention", "partial_rotary")
_STORE_METHODS = (
    *("within", "also", "scaled", "transposed", "unquantized", "name"),
    *("source", "part", "matrix", "vector", "join", "flat", "constant"),
)
_CALLABLES = [
    "gorgon:Engine",
    "gorgon:AsyncEngine",
    "gorgon:AsyncEngine.open",
    *(f"gorgon:Engine.{name}" for name in _ENGINE_METHODS),
    *(f"gorgon:AsyncEngine.{name}" for name in _ENGINE_METHODS),
    "gorgon.ops:selective_state_update",
    "gorgon.ops:causal_conv1d_update",
    "gorgon.ops:gated_delta_rule_update",
    "gorgon.packaging.text_export:export_text",
    *(f"gorgon.compiler.layers.assembly:Assembly.{name}" for name in _ASSEMBLY_METHODS),
    *(f"gorgon.compiler.layers.weights:Store.{name}" for name in _STORE_METHODS),
]
_CONSTANTS = [
    "gorgon.compiler.layers.assembly:FULL",
    "gorgon.compiler.layers.assembly:SLIDING",
    *(f"gorgon.compiler.layers.assembly:Assembly.{name}" for name in _ASSEMBLY_ATTRIBUTES),
]
_ERRORS = ["gorgon:GorgonError", "gorgon.errors:GorgonError", "gorgon.errors:QueueFull", "gorgon.errors:PromptTooLong"]
_ENGINE_ATTRIBUTES = ("device", "device_note", "manifest.tap_layers")


def observe(release):
    facts = set()
    for name in _CALLABLES:
        facts |= _signature(name)
    facts |= {f"{name} is {pkgutil.resolve_name(name)!r}" for name in _CONSTANTS}
    for name in _ERRORS:
        facts |= {f"{name} derives from {base.__name__}" for base in pkgutil.resolve_name(name).__mro__[1:]}

    with tempfile.TemporaryDirectory() as folder:
        # Every argument, by position.
        trace = Path(folder, "trace.json")
        arguments = (release / "bundles" / "eagle3", "q8", "eagle3", None, 4, "hybrid", "cpu", 1, 1500, 2**28, 9, trace)
        with Engine(*arguments) as engine:
            facts |= _engine(engine) | _openai_calls(engine)
        facts.add(f"Engine writes a trace: {trace.stat().st_size > 0}")
        return facts | asyncio.run(_async_engine(arguments))


def _signature(name):
    function = pkgutil.resolve_name(name)
    facts = {f"{name} is awaited: {inspect.iscoroutinefunction(function)}"}
    required = []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue  # what these take is observed by calling
        if parameter.kind != parameter.KEYWORD_ONLY:
            facts.add(f"{name} takes {parameter.name} at position {position}")
        if parameter.kind != parameter.POSITIONAL_ONLY:
            facts.add(f"{name} takes {parameter.name} by keyword")
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        else:
            facts.add(f"{name} has the default {parameter.name}={parameter.default!r}")
    return facts | {f"{name} requires only ({', '.join(required)})"}


def _attributes(name, result):
    """Returns a fact for each attribute of a result that holds data, with its type."""
    values = {key: getattr(result, key) for key in dir(result) if not key.startswith("_")}
    return {f"{name}.{key} is {type(value).__name__}" for key, value in values.items() if not callable(value)}


def _array(name, array):
    return f"{name} is {array.dtype} {list(array.shape)}"


def _engine(engine):
    facts = {f"Engine.{name} is {type(attrgetter(name)(engine)).__name__}" for name in _ENGINE_ATTRIBUTES}
    for options in requests.OPTIONS:
        engine.generate(requests.MESSAGES, max_tokens=4, **options)
        facts.add(f"Engine.generate takes {options}")
    [output] = engine.generate_many([[40, 41]], max_tokens=8, logprobs=2)
    *_, delta = engine.stream("Hello", max_tokens=8)
    return {
        *facts,
        *_attributes("output", output),
        *_attributes("output.logprobs[]", output.logprobs[0]),
        *_attributes("delta", delta),
        *_attributes("statistics", engine.statistics()),
        _array("Engine.logits", engine.logits([40, 41])),
        _array("Engine.features", engine.features([40, 41], engine.manifest.tap_layers[:2])),
    }


def _openai_calls(engine):
    facts = set()
    for name, bodies in [("chat.completions", requests.CHAT_ANSWERS), ("completions", requests.COMPLETION_ANSWERS)]:
        create = attrgetter(name)(engine).create
        for body in bodies:
            facts |= requests.shape(f"{name} response", create(**body).model_dump())
            with create(**body, extra_body=requests.STREAMED) as chunks:
                facts |= requests.shape(f"{name} chunks", [chunk.model_dump() for chunk in chunks])
    return facts


async def _async_engine(arguments):
    async with await AsyncEngine.open(*arguments) as engine:
        facts = {f"AsyncEngine.{name} is {type(attrgetter(name)(engine)).__name__}" for name in _ENGINE_ATTRIBUTES}
        facts |= _attributes("AsyncEngine output", await engine.generate("Hello", max_tokens=8))
        async with engine.stream("Hello", max_tokens=1) as deltas:
            facts |= _attributes("AsyncEngine delta", await anext(deltas))
        response = await engine.chat.completions.create(**requests.CHAT_ANSWERS[0])
        facts |= requests.shape("AsyncEngine chat.completions response", response.model_dump())
        async with await engine.completions.create(**requests.COMPLETION_ANSWERS[0], stream=True) as chunks:
            facts |= requests.shape("AsyncEngine completions chunks", [chunk.model_dump() async for chunk in chunks])
    return facts
