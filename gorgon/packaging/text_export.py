"""The public face of the exporter, whose code is in `gorgon.packaging.apps.text_export`."""

import os
from pathlib import Path

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.formats.bundle import is_bundle
from gorgon.packaging.apps import text_export as exporter
from gorgon.packaging.apps.text_export import TEXT_TABLE

__all__ = ["TEXT_TABLE", "export_text"]


def export_text(
    source_folder: str | os.PathLike[str], output_folder: str | os.PathLike[str], check: bool = True
) -> Path:
    """Writes `TEXT_TABLE` for a checkpoint, a bundle or a tokenizer's folder, and returns its path.

    With `check`, the runtime's C code is compiled for this machine and compared with the Python engine first.
    """
    folder = Path(source_folder)
    if (folder / "config.json").is_file() and not is_bundle(folder):
        folder = Checkpoint(folder.name, folder, has_weights=False).text_folder
    return exporter.export_text(folder, output_folder, check)
