"""The flags that several commands share, named after the options of `Engine` and of a request."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

Model = Annotated[str, Argument(help="Hub id or URL, org/repo:TAG, GGUF file, checkpoint, adapter or bundle folder.")]
Quantization = Annotated[str, Option(help="auto (as the model is quantised, or else q8), f32, f16, q8 or q4.")]
KvCache = Annotated[str, Option(help="The format of cached keys and values: auto, f16 or q8.")]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Adapter = Annotated[str | None, Option(help="Hub id or folder of a peft LoRA to merge into the model.")]
Speculation = Annotated[str, Option(help="auto, off, lookup, medusa, eagle3, mtp, block or model.")]
Draft = Annotated[
    str | None,
    Option(help="Hub id or folder of draft heads or a draft model; or none, to look for neither."),
]


def _size(text: str) -> int:
    """Parses a number of bytes, such as 1500, 1.5GB or 2GiB."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?))?B?", text.strip(), re.IGNORECASE)):
        raise BadParameter("give bytes, or a size such as 1.5GB")
    number, prefix, binary = match.groups()
    power = " KMGT".index((prefix or " ").upper())
    base = 1024 if binary else 1000
    return int(float(number) * base**power)


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise BadParameter(f"this is not JSON: {error}") from error


def _flag(kind: Any, help: str, *names: str, **settings: Any) -> Any:
    return Annotated[kind | None, Option(*names, help=help, **settings)]


_GROUPS: dict[str, dict[str, Any]] = {
    "engine_options": {
        "quantization": Quantization,
        "adapter": Adapter,
        "kv_cache": KvCache,
        "speculation": Speculation,
        "draft": Draft,
        "draft_rows": _flag(int, "Nodes in each tree, root included; else the planner chooses."),
        "prefill_mode": _flag(str, "hybrid or chunked."),
        "device": Device,
        "threads": _flag(int, "The performance cores by default."),
        "context_window_size": _flag(int, "The model's own by default."),
        "max_memory": _flag(int, "Such as 2GB; what is free by default.", parser=_size, metavar="SIZE"),
        "trace": _flag(str, "Write a Chrome trace of the loop to this file.", metavar="FILE"),
        "sharing": _flag(
            str, "What requests gain from each other: all, prefixes (the drafter learns nothing) or none."
        ),
        "learned_file": _flag(str, "Keep what the drafter learns in this file.", metavar="FILE"),
    },
    "request_options": {
        "max_tokens": _flag(int, "The longest answer."),
        "temperature": _flag(float, "0 is greedy."),
        "top_k": _flag(int, "Keep this many tokens."),
        "top_p": _flag(float, "Keep this much probability."),
        "min_p": _flag(float, "Drop tokens below this share of the best one's probability."),
        "seed": _flag(int, "Makes sampling repeatable."),
        "repetition_penalty": _flag(float, "Over the prompt and the answer; 1 is none."),
        "presence_penalty": _flag(float, "Over the answer; 0 is none."),
        "frequency_penalty": _flag(float, "Over the answer; 0 is none."),
        "logit_bias": _flag(str, 'Such as {"42": -5}.', parser=_json, metavar="JSON"),
        "stop": _flag(list[str], "Text that ends the answer; may be repeated."),
        "ignore_eos": _flag(bool, "Go on past the end-of-turn token.", "--ignore-eos"),
        "response_format": _flag(str, 'Such as {"type": "json_object"}.', parser=_json, metavar="JSON"),
        "medusa_choices": _flag(str, "A fixed tree, such as [[0],[1],[0,0]].", parser=_json, metavar="JSON"),
        "heads_top_k": _flag(str, "A fixed tree by head, such as [3,2].", parser=_json, metavar="JSON"),
        "acceptance": _flag(str, "exact, or typical, which changes the distribution."),
    },
}


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameters `engine_options` and `request_options` with their flags.

    The command gets each as a dict of the flags that were given.
    """
    signature = inspect.signature(command)
    groups = {name: flags for name, flags in _GROUPS.items() if name in signature.parameters}
    shared = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for flags in groups.values()
        for name, annotation in flags.items()
    ]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        for group, flags in groups.items():
            arguments[group] = {name: value for name in flags if (value := arguments.pop(name)) is not None}
        command(**arguments)

    parameters = [parameter for name, parameter in signature.parameters.items() if name not in groups] + shared
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run
