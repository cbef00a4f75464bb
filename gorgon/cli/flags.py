"""The flags that several commands share, named after the options of `Engine` and of a request."""

import functools
import inspect
import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

# The panels of `--help`.
MODEL_PANEL = "Model"
RESOURCES_PANEL = "Device and memory"
SPECULATION_PANEL = "Speculation"
SAMPLING_PANEL = "Sampling"
ANSWER_PANEL = "Length and format"

Model = Annotated[str, Argument(help="Hub id or URL, org/repo:TAG, GGUF file, checkpoint, adapter or bundle folder.")]
Quantization = Annotated[
    str, Option(help="auto (as the model is quantised, or else q8), f32, f16, q8 or q4.", rich_help_panel=MODEL_PANEL)
]
KvCache = Annotated[
    str, Option(help="The format of cached keys and values: auto, f16 or q8.", rich_help_panel=MODEL_PANEL)
]
Device = Annotated[str, Option(help="auto, cpu or cuda.", rich_help_panel=RESOURCES_PANEL)]
Adapter = Annotated[
    str | None, Option(help="Hub id or folder of a peft LoRA to merge into the model.", rich_help_panel=MODEL_PANEL)
]
Speculation = Annotated[
    str,
    Option(
        help="auto, off, lookup, medusa, eagle3, mtp, assistant, block or model.", rich_help_panel=SPECULATION_PANEL
    ),
]
Draft = Annotated[
    str | None,
    Option(
        help="Hub id or folder of draft heads or a draft model; or none, to look for neither.",
        rich_help_panel=SPECULATION_PANEL,
    ),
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


def _flag(panel: str, kind: Any, help: str, *names: str, **settings: Any) -> Any:
    return Annotated[kind | None, Option(*names, help=help, rich_help_panel=panel, **settings)]


_resource = functools.partial(_flag, RESOURCES_PANEL)
_speculation = functools.partial(_flag, SPECULATION_PANEL)
_sampling = functools.partial(_flag, SAMPLING_PANEL)
_answer = functools.partial(_flag, ANSWER_PANEL)

_GROUPS: dict[str, dict[str, Any]] = {
    "engine_options": {
        "quantization": Quantization,
        "adapter": Adapter,
        "kv_cache": KvCache,
        "device": Device,
        "threads": _resource(int, "The performance cores by default."),
        "context_window_size": _resource(int, "The model's own by default."),
        "max_memory": _resource(int, "Such as 2GB; what is free by default.", parser=_size, metavar="SIZE"),
        "prefill_mode": _resource(str, "hybrid or chunked."),
        "sharing": _resource(
            str, "What requests gain from each other: all, prefixes (the drafter learns nothing) or none."
        ),
        "trace": _resource(str, "Write a Chrome trace of the loop to this file.", metavar="FILE"),
        "speculation": Speculation,
        "draft": Draft,
        "draft_rows": _speculation(int, "Nodes in each tree, root included; else the planner chooses."),
        "learned_file": _speculation(str, "Keep what the drafter learns in this file.", metavar="FILE"),
    },
    "request_options": {
        "max_tokens": _answer(int, "The longest answer."),
        "stop": _answer(list[str], "Text that ends the answer; may be repeated."),
        "ignore_eos": _answer(bool, "Go on past the end-of-turn token.", "--ignore-eos"),
        "response_format": _answer(str, 'Such as {"type": "json_object"}.', parser=_json, metavar="JSON"),
        "temperature": _sampling(float, "0 is greedy."),
        "top_k": _sampling(int, "Keep this many tokens."),
        "top_p": _sampling(float, "Keep this much probability."),
        "min_p": _sampling(float, "Drop tokens below this share of the best one's probability."),
        "seed": _sampling(int, "Makes sampling repeatable."),
        "repetition_penalty": _sampling(float, "Over the prompt and the answer; 1 is none."),
        "presence_penalty": _sampling(float, "Over the answer; 0 is none."),
        "frequency_penalty": _sampling(float, "Over the answer; 0 is none."),
        "logit_bias": _sampling(str, 'Such as {"42": -5}.', parser=_json, metavar="JSON"),
        "medusa_choices": _speculation(str, "A fixed tree, such as [[0],[1],[0,0]].", parser=_json, metavar="JSON"),
        "heads_top_k": _speculation(str, "A fixed tree by head, such as [3,2].", parser=_json, metavar="JSON"),
        "acceptance": _speculation(str, "exact, or typical, which changes the distribution."),
    },
}
REQUEST_OPTIONS = tuple(_GROUPS["request_options"])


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
