"""Puts an embedder's file beside its text files, in the JIT cache or in a bundle."""

import json
from pathlib import Path

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.embedder_files import embedder_sources
from gorgon.checkpoints.embedders.description import describe, lowers_case
from gorgon.checkpoints.embedders.tasks import settings_folder, tasks_of
from gorgon.checkpoints.text import cached_folder, read_folder
from gorgon.formats.embedder import EMBEDDER_FILE
from gorgon.support.files import file_sha256, read_json
from gorgon.support.full_disk import temporary_folder


def runtime_folder(checkpoint: Checkpoint) -> Path:
    """Returns the checkpoint's `text_folder` or, for an embedder, a copy to which `write_embedder` has added."""
    if tasks_of(checkpoint) == ("generate",):
        return checkpoint.text_folder

    def make_files() -> dict[str, bytes]:
        with temporary_folder("gorgon-embedder-") as temporary:
            folder = Path(temporary)
            for name, content in read_folder(checkpoint.text_folder).items():
                (folder / name).write_bytes(content)
            write_embedder(checkpoint, folder)
            return read_folder(folder) | {EMBEDDER_FILE: (folder / EMBEDDER_FILE).read_bytes()}

    key = {
        "text": str(checkpoint.text_folder),
        "config": checkpoint.config,
        "stamp": checkpoint.stamp(),
        "sources": _source_digests(settings_folder(checkpoint)),
    }
    return cached_folder(key, checkpoint.name, make_files)


def write_embedder(checkpoint: Checkpoint, folder: Path) -> None:
    """Completes a folder that holds the checkpoint's text files. A mere language model needs nothing."""
    if tasks_of(checkpoint) == ("generate",):
        return
    spec = describe(checkpoint)
    spec.write(folder)
    if not spec.generates and lowers_case(checkpoint):
        path = folder / "tokenizer.json"
        tokenizer = read_json(path)
        steps = [{"type": "Lowercase"}, *filter(None, [tokenizer.get("normalizer")])]
        tokenizer["normalizer"] = {"type": "Sequence", "normalizers": steps}
        path.write_bytes(json.dumps(tokenizer, ensure_ascii=False).encode())


def _source_digests(folder: Path | None) -> dict[str, str]:
    if folder is None:
        return {}
    paths = {path.relative_to(folder).as_posix(): path for path in (*folder.glob("*"), *folder.glob("*/*"))}
    return {name: file_sha256(paths[name]) for name in embedder_sources(paths) if paths[name].is_file()}
