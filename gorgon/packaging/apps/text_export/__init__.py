"""Exports a model's tokenizer and chat format as the table that the embedded runtime reads."""

import os
from pathlib import Path

from gorgon.errors import GorgonError
from gorgon.packaging.apps.text_export.chat_format import write_chat_format
from gorgon.packaging.apps.text_export.pipeline import write_pipeline
from gorgon.packaging.apps.text_export.source import TokenizerSource
from gorgon.packaging.apps.text_export.table import NotExportable, Table
from gorgon.packaging.apps.text_export.verify import verify
from gorgon.packaging.apps.text_export.vocabulary import write_vocabulary
from gorgon.support.files import write_atomically

TEXT_TABLE = "text.bin"


def export_text(
    source_folder: str | os.PathLike[str], output_folder: str | os.PathLike[str], check: bool = True
) -> Path:
    """Writes `TEXT_TABLE` and returns its path, or refuses what the embedded runtime cannot reproduce exactly.

    With `check`, the runtime's C code is compiled for this machine and compared with the Python engine first.
    """
    source = TokenizerSource(Path(source_folder))
    table = Table()
    try:
        write_pipeline(table, source)
        write_vocabulary(table, source)
        write_chat_format(table, source)
        data = table.to_bytes()
        if check:
            verify(data, source)
    except (NotExportable, RecursionError) as error:
        cause = error if isinstance(error, NotExportable) else "a pattern or the chat template is nested too deeply"
        raise GorgonError(
            f"the embedded runtime cannot reproduce the text handling of {source_folder}: {cause}; "
            "run this model with the Python engine, or package another"
        ) from error
    path = Path(output_folder) / TEXT_TABLE
    write_atomically(path, data, parents=True)
    return path
