"""Turns a model's name into a local folder or file, which it downloads if need be."""

import os
from dataclasses import replace
from pathlib import Path

from gorgon.checkpoints.hub.download import GgufCheck, download, newest_contents
from gorgon.checkpoints.hub.folders import file_names, holds_only_gguf, is_pth
from gorgon.checkpoints.hub.gguf_files import gguf_models, is_gguf, model_stem
from gorgon.checkpoints.hub.names import HubName, hub_name, parse_name
from gorgon.checkpoints.hub.snapshots import Contents, cached_contents
from gorgon.errors import GorgonError
from gorgon.support.files import expand_home


def locate(model: str | os.PathLike[str], weights: bool = True) -> Path:
    """Returns a model's folder, or its GGUF file. A folder's weights are fetched only if `weights` is set."""
    return locate_named(model, weights)[1]


def locate_named(
    model: str | os.PathLike[str], weights: bool = True, check_gguf: GgufCheck | None = None
) -> tuple[str, Path]:
    """Returns the model's name for people to read, and what `locate` gives."""
    if name := hub_name(model):
        contents = _downloaded(name, weights, check_gguf)
        return str(contents.name), contents.place
    place = local_place(model)
    return place.name if place.is_dir() else model_stem(place.name), place


def local_place(model: str | os.PathLike[str]) -> Path:
    path = expand_home(model)
    if not path.is_dir():
        if not (is_pth(path) or is_gguf(path)):
            raise GorgonError(
                f"{os.fspath(model)!r} is a file, but no GGUF; give the checkpoint folder, which holds config.json"
            )
        # The file itself is not resolved: its name tells its shards, and the Hugging Face cache links it to a hash.
        return path.parent.resolve() / path.name
    folder = path.resolve()
    names = file_names(folder)
    if not holds_only_gguf(names):
        return folder
    models = gguf_models(names)
    if len(models) > 1:
        raise GorgonError(f"{folder} holds several GGUF models; give one of its files: {', '.join(models)}")
    return folder / models[0]


def cached_folder(repo: str) -> Path | None:
    """Returns the folder of a repository whose weights and tokenizer are downloaded. It never uses the network."""
    name = parse_name(repo)
    contents = cached_contents(name) if name else None
    if contents and not contents.gguf and contents.has_files(weights=True) and contents.has_or_lacks("tokenizer.json"):
        return contents.place
    return None


def _downloaded(name: HubName, weights: bool, check_gguf: GgufCheck | None) -> Contents:
    cached = cached_contents(name)
    if cached is None or not cached.has_files(weights):
        newest = newest_contents(name)
        download(newest, weights, check_gguf)
        return newest
    if not cached.has_all_small_files():
        try:
            # The same commit is completed, since a newer one might mean downloading the weights again.
            download(newest_contents(replace(name, revision=cached.commit)), weights=False)
        except GorgonError:
            # Another tool may have fetched all there is without noting what the repository lacks.
            if not cached.has_usual_text_files():
                raise
    return cached
