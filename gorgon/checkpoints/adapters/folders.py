"""Recognises an adapter's folder, and finds the model that it was trained on."""

import os
import re
from pathlib import Path

from gorgon.checkpoints.hub.folders import ADAPTER_CONFIG, adapter_files
from gorgon.errors import GorgonError
from gorgon.support.files import expand_home, one_line, read_json

_MODEL_WEIGHTS = re.compile(r"(model|pytorch_model)\.(safetensors|bin)(\.index\.json)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots[/\\]([0-9a-f]{40})[/\\]?$", re.ASCII)
_BARE_GPT2 = re.compile(r"gpt2(-medium|-large|-xl)?")  # from before every model had an owner


def is_adapter(folder: Path) -> bool:
    """Returns whether a folder holds an adapter. A whole model with an adapter's files left beside it is a model."""
    if not os.path.lexists(folder / ADAPTER_CONFIG):
        return False
    if not os.path.lexists(folder / "config.json"):
        return True
    return bool(weights_of(folder)) and not any(_MODEL_WEIGHTS.fullmatch(path.name) for path in folder.iterdir())


def weights_of(folder: Path) -> Path | None:
    names = adapter_files([path.name for path in folder.iterdir()])
    return next((folder / name for name in names if name != ADAPTER_CONFIG), None)


def base_of(folder: Path) -> str:
    """Returns the path, or the hub id and revision, of an adapter's base model."""
    config = read_json(folder / ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    cure = "give that model, with the adapter as adapter= (--adapter)"
    if not (base and isinstance(base, str)):
        raise GorgonError(f"{folder / ADAPTER_CONFIG} does not name its base model; {cure}")
    # A relative path starts where training was started, which is usually above the adapter.
    for start in (Path.cwd(), folder, *folder.parents):
        path = start / expand_home(base)
        if os.path.lexists(path / "config.json") and not is_adapter(path):
            return os.path.realpath(path)
    if snapshot := _SNAPSHOT.search(base):  # in another machine's cache
        return "{}/{}@{}".format(*snapshot.groups())
    repo = f"openai-community/{base}" if _BARE_GPT2.fullmatch(base) else base
    if not _HUB_ID.fullmatch(repo):
        raise GorgonError(f"{folder} is an adapter for {one_line(base)!r}, which is not on this machine; {cure}")
    return f"{repo}@{config['revision']}" if config.get("revision") else repo
