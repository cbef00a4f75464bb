"""The embedded runtime's tokenizer and chat format, exported and verified once per model."""

import tempfile
from pathlib import Path

from gorgon.compiler.checkpoint import Checkpoint
from gorgon.compiler.request import source_digest
from gorgon.errors import GorgonError
from gorgon.packaging.cache import Cache
from gorgon.packaging.jit import text_digests, write_text_files
from gorgon.packaging.text_export import TEXT_TABLE, export_text
from gorgon.progress import stage

_SOURCES = (
    *("packaging/text_export/**/*.py", "runtime/native/text/*.[ch]"),
    *(f"runtime/{name}.py" for name in ("chat_template", "control_tokens", "text_stream", "tokenizer")),
)


def cached_text_table(checkpoint: Checkpoint, cache: Cache) -> Path:
    def build(folder: Path) -> None:
        with stage(f"Exporting the tokenizer of {checkpoint.name}"), tempfile.TemporaryDirectory(dir=folder) as source:
            write_text_files(checkpoint, Path(source))
            try:
                export_text(Path(source), folder)
            except GorgonError as error:
                raise GorgonError(str(error).replace(source, str(checkpoint.folder))) from error

    key = {"files": text_digests(checkpoint), "exporter": source_digest(_SOURCES)}
    return cache.obtain("text-table", key, checkpoint.name, build) / TEXT_TABLE
