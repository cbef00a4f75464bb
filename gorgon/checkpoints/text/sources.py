"""Which files of a checkpoint its text files are made from."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

from gorgon.checkpoints.text.images import PROCESSOR_FILES
from gorgon.checkpoints.text.world import VOCABULARY_FILES
from gorgon.support.files import TEXT_FILES, unreadable

_TEMPLATE_FOLDER = "additional_chat_templates"
_COMPANION = re.compile(rf"added_tokens\.json|tokenizer\.[\d.]+\.json|{_TEMPLATE_FOLDER}/\w[\w. -]*\.jinja")
# transformers reads these only where there is no tokenizer.json.
_OLDER_VOCABULARY = re.compile(
    r"vocab\.(json|txt)|tekken\.json|(tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?)\.model"
)
_MERGES = "merges.txt"


def text_sources(names: Iterable[str]) -> list[str]:
    """Returns those of a checkpoint's file names, which may have folders, that its text files depend on."""
    names = sorted(names)
    wanted = [name for name in names if name in (*TEXT_FILES, *PROCESSOR_FILES) or _COMPANION.fullmatch(name)]
    if world := world_vocabulary(names):
        wanted.append(world)
    elif "tokenizer.json" not in wanted:
        wanted += [name for name in names if name == _MERGES or _OLDER_VOCABULARY.fullmatch(name)]
    return wanted


def world_vocabulary(names: Iterable[str]) -> str | None:
    """Names the newest RWKV World vocabulary. It outranks a tokenizer.json, which can only approximate it as BPE."""
    return max(filter(VOCABULARY_FILES.fullmatch, names), default=None)


def has_vocabulary(names: Collection[str]) -> bool:
    is_older = any(map(_OLDER_VOCABULARY.fullmatch, names))
    return "tokenizer.json" in names or is_older or bool(world_vocabulary(names))


def source_paths(folder: Path) -> dict[str, Path]:
    """Returns the folder's `text_sources`. A broken link is among them, so that reading it names it."""
    try:
        paths = [*folder.iterdir(), *folder.glob(f"{_TEMPLATE_FOLDER}/*")]
    except OSError as error:
        raise unreadable(folder, error) from error
    return {name: folder / name for name in text_sources(path.relative_to(folder).as_posix() for path in paths)}
