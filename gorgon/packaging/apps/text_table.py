"""The embedded runtime's tokenizer and chat format, exported and verified once per model."""

import tempfile
from pathlib import Path

from gorgon.cache import Cache
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.errors import GorgonError
from gorgon.packaging.apps.text_export import TEXT_TABLE, export_text
from gorgon.packaging.jit.build import text_digests, write_text_files
from gorgon.support.progress import stage
from gorgon.support.sources import source_digest

_EXPORTER_PACKAGES = ("packaging/apps/text_export", "runtime/native", "runtime/text")


def cached_text_table(checkpoint: Checkpoint, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        with stage(f"Exporting the tokenizer of {checkpoint.name}"), tempfile.TemporaryDirectory(dir=folder) as source:
            write_text_files(checkpoint, Path(source))
            try:
                export_text(Path(source), folder)
            except GorgonError as error:
                raise GorgonError(str(error).replace(source, str(checkpoint.folder))) from error

    key = {"files": text_digests(checkpoint), "exporter": source_digest(*_EXPORTER_PACKAGES)}
    return cache.obtain("text-table", key, checkpoint.name, build) / TEXT_TABLE
