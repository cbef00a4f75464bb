"""The models that the operator has named, each with its name for clients and its engine options."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from gorgon.errors import GorgonError
from gorgon.formats.bundle import is_bundle
from gorgon.formats.embedder import Tasks, stored_tasks
from gorgon.formats.manifest import Manifest
from gorgon.runtime.config import COUNTS, NO_DRAFT, EngineConfig
from gorgon.support.files import expand_home

_OF_THE_SERVER = ("model", "max_memory", "max_queue")
_OPTIONS = [field.name for field in fields(EngineConfig) if field.name not in _OF_THE_SERVER]
_WRITTEN_FILES = ("trace", "learned_file")
_OF_ONE_MODEL = ("draft", "adapter", *_WRITTEN_FILES)
# A name may hold a colon, as in org/repo:Q4_K_M, and so may a value.
_MODEL_OPTION = re.compile(r"(?P<name>.+?):(?P<option>[a-z_-]+)=(?P<value>.+)", re.DOTALL)


@dataclass(frozen=True)
class Offer:
    name: str | None  # None only for a server's one model, which then takes its engine's name
    source: str
    options: Mapping[str, Any]  # of its `Engine`
    tasks: Tasks = ("generate",)  # as far as is known before a load


def read_offers(
    sources: Sequence[str], names: Sequence[str], shared: Mapping[str, Any], own: Sequence[str]
) -> list[Offer]:
    """`shared` holds the engine options of all models, and `own` those of one each, as NAME:OPTION=VALUE.

    Several models load only on demand, so whatever can be found wrong without their weights is reported here.
    """
    if len(sources) == 1 and not own:
        return [Offer(names[-1] if names else None, sources[0], shared)]
    if len(sources) > 1:
        _refuse_options_of_one_model(shared)
    names = names or [_own_name(source) for source in sources]
    _check_names(names, sources)
    options = {name: dict(shared) for name in names}
    for text in own:
        name, option, value = _parse_model_option(text, names)
        options[name][option] = value
    offers = [Offer(name, source, options[name]) for name, source in zip(names, sources, strict=True)]
    _refuse_shared_files(offers)
    return [replace(offer, tasks=_check(offer)) for offer in offers]


def _refuse_options_of_one_model(shared: Mapping[str, Any]) -> None:
    for option in _OF_ONE_MODEL:
        if option in shared and (option, shared[option]) != ("draft", NO_DRAFT):
            flag = _spelled(option)
            raise GorgonError(
                f"--{flag} suits only one model; say which, as --model-option NAME:{flag}={shared[option]}"
            )


def _own_name(source: str) -> str:
    if is_bundle(source):
        return Manifest.read(expand_home(source)).model
    from gorgon.packaging.jit.naming import model_name  # slow to import, and bundles do without it

    return model_name(source)


def _check_names(names: Sequence[str], sources: Sequence[str]) -> None:
    cure = "give --model-name once for each model, in their order"
    if len(names) != len(sources):
        raise GorgonError(f"--model-name is given {len(names)} times for {len(sources)} models; {cure}")
    for index, name in enumerate(names):
        if not name:
            raise GorgonError(f"the name of {sources[index]} is empty; {cure}")
        if (first := names.index(name)) != index:
            raise GorgonError(f"{sources[first]} and {sources[index]} are both named {name!r}; {cure}")


def _parse_model_option(text: str, names: Sequence[str]) -> tuple[str, str, Any]:
    match = _MODEL_OPTION.fullmatch(text)
    if not match:
        raise GorgonError(f"--model-option {text!r} is not NAME:OPTION=VALUE; write it like {names[0]}:quantization=q4")
    name, spelled, value = match.groups()
    option = spelled.lstrip("-").replace("-", "_")
    if name not in names:
        raise GorgonError(f"--model-option names {name!r}, which is not served; name one of {', '.join(names)}")
    if option not in _OPTIONS:
        raise GorgonError(f"a model has no option {spelled!r} of its own; give {', '.join(map(_spelled, _OPTIONS))}")
    return name, option, int(value) if option in COUNTS and value.isdecimal() else value


def _refuse_shared_files(offers: Sequence[Offer]) -> None:
    written = [offer.options[option] for offer in offers for option in _WRITTEN_FILES if option in offer.options]
    paths = [os.path.realpath(expand_home(path)) for path in written]
    for path in paths:
        if paths.count(path) > 1:
            raise GorgonError(f"{path} would be written twice; give each model files of its own")


def _check(offer: Offer) -> Tasks:
    """Returns what the model can do."""
    config = EngineConfig.resolve(**vars(EngineConfig(model=offer.source, **offer.options)))
    if is_bundle(offer.source):
        Manifest.read(expand_home(offer.source))
        return stored_tasks(expand_home(offer.source))
    from gorgon.packaging.jit.naming import check_sources

    return check_sources(config)


def _spelled(option: str) -> str:
    return option.replace("_", "-")
