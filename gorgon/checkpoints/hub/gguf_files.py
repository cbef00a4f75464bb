"""Recognises GGUF files, and picks one model's files out of a folder or a repository."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from gorgon.errors import GorgonError
from gorgon.support.files import unreadable

SUFFIX = ".gguf"
DEFAULT_TAGS = ("Q4_K_M", "Q8_0")  # llama.cpp's order

_MAGIC = b"GGUF"
_ANY_TAG = "latest"  # ollama's word for no tag
_SHARD = re.compile(r"-\d{5}-of-(?P<count>\d{5})(?=\.gguf$)", re.IGNORECASE)
# Files that accompany a model: vision towers, importance matrices and drafters.
_COMPANION = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-|^\.", re.IGNORECASE)
_PROJECTOR_TYPES = ("F16", "BF16", "F32", "Q8_0")  # a tower is rounded anew, so floats are the better source
_WORD = re.compile(r"\w+(?:\.\d\w*)?")
_TYPE = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4)(?:_(?:[A-Z0-9]{1,3}))*(?![A-Z0-9])")


def has_suffix(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def is_gguf(path: Path) -> bool:
    """Returns whether a file is named as a GGUF or begins as one. Ollama's blobs have no suffix."""
    if has_suffix(path.name):
        return True
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            return file.read(len(_MAGIC)) == _MAGIC
    except OSError as error:
        raise unreadable(path, error) from error


def model_stem(name: str) -> str:
    """Returns a file's name without its suffix and its shard number."""
    return _SHARD.sub("", name)[: -len(SUFFIX)] if has_suffix(name) else name


def shard_names(name: str) -> list[str]:
    """Returns the names of all the files of a model, given any one of them."""
    shard = _SHARD.search(name)
    if shard is None or not int(shard["count"]):
        return [name]
    numbers = range(1, int(shard["count"]) + 1)
    return [_SHARD.sub(f"-{number:05}-of-{shard['count']}", name) for number in numbers]


def gguf_models(names: Iterable[str]) -> list[str]:
    """Returns one file for each model among `names`. A model that is there both whole and split counts once."""
    models: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (len(name), name)):
        if has_suffix(name) and not _COMPANION.search(PurePosixPath(name).name):
            models.setdefault(model_stem(name), name)
    return sorted(models.values())


def projectors(names: Iterable[str], model: str) -> list[str]:
    """Returns the mmproj files in the model's folder or above it. The nearest, in place and in name, come first."""
    folder = PurePosixPath(model).parent
    words = set(_WORD.findall(_base_stem(model).upper())) - {_type_of(model)}

    def distance(name: str) -> tuple[int, int, int, str]:
        kind = _type_of(name)
        shared = words.intersection(_WORD.findall(_base_stem(name).upper()))
        preference = _PROJECTOR_TYPES.index(kind) if kind in _PROJECTOR_TYPES else len(_PROJECTOR_TYPES)
        return -name.count("/"), -len(shared), preference, name

    paths = map(PurePosixPath, filter(is_projector, names))
    return sorted((str(path) for path in paths if folder.is_relative_to(path.parent)), key=distance)


def is_projector(name: str) -> bool:
    file = PurePosixPath(name).name
    return has_suffix(file) and "mmproj" in file.lower() and not file.startswith(".")


def tag_of(name: str, models: Collection[str]) -> str:
    """Returns the shortest tag that picks this file among the models: its type, its name or its path."""
    for spell in (_type_of, _base_stem):
        tag = spell(name)
        if tag and [model_stem(model) for model in _matches(tag, models)] == [model_stem(name)]:
            return tag
    return shard_names(name)[0]


def choose_gguf(names: Collection[str], tag: str | None, where: str) -> str:
    """Returns a file of the model that the tag picks. `where` names the repository in errors."""
    models = gguf_models(names)
    if tag is not None and tag.lower() != _ANY_TAG:
        found = [tag] if has_suffix(tag) and tag in names else _matches(tag, models)
        problem = f"has {'several GGUF files' if found else 'no GGUF file'} with the tag {tag!r}"
    else:
        found = next(filter(None, (_matches(default, models) for default in DEFAULT_TAGS)), models)
        problem = "has several GGUF files"
    if len(found) == 1:
        return found[0]
    if not models:
        raise GorgonError(f"{where} has no GGUF files; leave out the tag, or choose another repository")
    tags = sorted(tag_of(model, models) for model in found or models)
    raise GorgonError(f"{where} {problem}; give {where}:TAG with one of {', '.join(tags)}")


def _matches(tag: str, models: Collection[str]) -> list[str]:
    """Returns the models of that type or, failing those, the ones whose names end in those words."""
    wanted = model_stem(tag).upper()
    ending = re.compile(rf"(^|[-./]){re.escape(wanted)}$")
    typed = [model for model in models if _type_of(model) == wanted]
    return typed or [model for model in models if ending.search(model_stem(model).upper())]


def _type_of(name: str) -> str | None:
    """Returns the last word of a path that names a type, such as Q4_K_M. Some files have it only in their folder."""
    types = _TYPE.findall(model_stem(name).upper())
    return types[-1] if types else None


def _base_stem(name: str) -> str:
    return model_stem(PurePosixPath(name).name)
