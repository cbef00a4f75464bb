"""Finds a published drafter for a model in catalogue.json, and fetches it if it is small enough."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gorgon.checkpoints import hub
from gorgon.checkpoints.checkpoint import Checkpoint, text_config
from gorgon.errors import GorgonError
from gorgon.packaging.jit.choice import DrafterChoice, failure_text
from gorgon.packaging.jit.notes import RETRY_SECONDS, Notes
from gorgon.runtime.scheduling.memory import megabytes
from gorgon.support.files import read_json

CATALOGUE_VERSION = 1
CATALOGUE_FILE = Path(__file__).with_name("catalogue.json")
MOST_SHARE = 0.2  # of the size of the model's unquantised weight files, that a drafter's may have
_BFLOAT16_BYTES = 2

_logger = logging.getLogger(__name__)
_LISTED = "a listed tokenizer"


class _TooLarge(GorgonError):
    """The drafter is not worth its download for this model, today or later."""


def catalogue_drafter(
    target: Checkpoint, speculation: str, notes: Notes, leave_out: Callable[[str, str], None]
) -> DrafterChoice | None:
    """Returns the first listed drafter that can be had and fits. `leave_out` hears each new failure's id and reason."""
    for repo in listed_drafters(target, speculation, notes):
        if hub.cached_folder(repo) is None:
            _fetch(repo, target, notes, leave_out)
        if (folder := hub.cached_folder(repo)) is None:
            continue
        key = {"unfit": str(folder), "stamps": [target.stamp(), _tokenizer_stamp(target)]}
        if speculation == "auto" and notes.read(key):
            continue
        try:
            return _open(Checkpoint(repo, folder), target, speculation, notes)
        except Exception as error:
            notes.write(key, f"{repo} does not fit {target.name}", RETRY_SECONDS)
            leave_out(repo, failure_text(error))
    return None


def listed_drafters(target: Checkpoint, speculation: str, notes: Notes) -> list[str]:
    """Returns the hub ids of the drafters for the model, best first.

    A model that is not listed by name gets those of the first listed model with its shape and its tokenizer.
    """
    catalogue = read_json(CATALOGUE_FILE)
    if catalogue.get("format_version") != CATALOGUE_VERSION:
        raise GorgonError(f"{CATALOGUE_FILE} is not of format version {CATALOGUE_VERSION}; install Gorgon again")
    models = catalogue["models"]
    named = (model for model in models if model["id"].lower() == target.name.lower())
    alike = (model for model in models if _has_shape(target, model) and _has_token(target, model["token"], notes))
    model = next(named, None) or next(alike, None)
    repos = model["drafters"] if model else []
    return [repo for repo in repos if speculation in ("auto", catalogue["drafters"][repo]["speculation"])]


def _has_shape(target: Checkpoint, model: dict[str, Any]) -> bool:
    config = text_config(target.config)
    family = target.config["model_type"].removesuffix("_text")  # a copy may have dropped the vision tower
    family = family.removesuffix("_unified")  # which a GGUF file does not tell from plain Gemma 4
    return (family, config.get("hidden_size"), config.get("num_hidden_layers")) == tuple(model["shape"])


def _has_token(target: Checkpoint, token: list[Any], notes: Notes) -> bool:
    """A special token and its id tell a family's tokenizer, whatever a fine-tune has added to it."""
    key = {"token": token, "tokenizer": _tokenizer_stamp(target)}
    if verdict := notes.read(key):
        return verdict == _LISTED
    added = read_json(target.vocabulary_file).get("added_tokens") or ()
    found = any([entry["content"], entry["id"]] == token for entry in added)
    notes.write(key, _LISTED if found else "a tokenizer that is not listed")
    return found


def _tokenizer_stamp(model: Checkpoint) -> list[Any]:
    path = model.vocabulary_file.resolve()
    stat = path.stat()
    return [str(path), stat.st_size, stat.st_mtime_ns]


def _open(draft: Checkpoint, target: Checkpoint, speculation: str, notes: Notes) -> DrafterChoice:
    # Comparing two large tokenizers would take much of a cached load's time.
    key = {"fits": str(draft.folder), "tokenizer": _tokenizer_stamp(target)}
    same_tokenizer = bool(notes.read(key))
    choice = DrafterChoice.check(draft, target, speculation, same_tokenizer)
    if not same_tokenizer:
        notes.write(key, f"{draft.name} fits the tokenizer of {target.name}")
    return replace(choice, from_catalogue=True)


def _fetch(repo: str, target: Checkpoint, notes: Notes, leave_out: Callable[[str, str], None]) -> None:
    """Downloads the drafter, unless that has failed lately."""
    model_bytes = _unquantized_bytes(target)
    hub_key = {"unreachable": os.environ.get("HF_ENDPOINT")}
    repo_key = {"unfetched": repo, "model_bytes": model_bytes}
    if hub.is_offline() or not notes.may_fetch or notes.read(hub_key) or notes.read(repo_key):
        _logger.info("not fetching the drafter %s", repo)
        return
    try:
        size = hub.safetensors_bytes(repo)
        _check_size(size, model_bytes)
        _logger.warning(
            'Fetching %s (%d MB) to speed up %s; draft="none" turns this off', repo, megabytes(size), target.name
        )
        hub.locate(repo)
    except hub.HubUnreachable:
        notes.write(hub_key, "the Hugging Face Hub was not reached", RETRY_SECONDS)
        leave_out(repo, "the Hugging Face Hub cannot be reached")
    except Exception as error:
        notes.write(repo_key, f"{repo} was not fetched", math.inf if isinstance(error, _TooLarge) else RETRY_SECONDS)
        leave_out(repo, failure_text(error))


def _unquantized_bytes(model: Checkpoint) -> int:
    """Drafters are published as floats, so a quantised model counts as the floats that it was made from."""
    if model.stored_as:
        return _BFLOAT16_BYTES * sum(map(math.prod, model.shapes.values()))
    return sum(path.stat().st_size for path in model.weight_paths())


def _check_size(size: int, model_bytes: int) -> None:
    if size > MOST_SHARE * model_bytes:
        raise _TooLarge(f"its {megabytes(size)} MB are over {MOST_SHARE:.0%} of the model's {megabytes(model_bytes)}")
    # The model may have yet to be converted, and the drafter must not take the room for that.
    if size + model_bytes > hub.free_bytes():
        raise GorgonError(f"the disk has too little room for its {megabytes(size)} MB beside the converted model")
