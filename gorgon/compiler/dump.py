"""Writes what `--dump-ir` shows: the module after each pass, and the generated source."""

from pathlib import Path
from typing import Any

from gorgon.errors import GorgonError

_MODULE_FILES = "[0-9][0-9]-*.py"


class IrDump:
    """Numbers the modules in order. Without a folder it writes nothing."""

    def __init__(self, folder: Path | None, first_number: int = 0) -> None:
        self._folder = folder
        self._number = first_number
        if folder:
            for stale in folder.glob(_MODULE_FILES):  # an earlier dump may have run other passes
                stale.unlink()

    @property
    def writes(self) -> bool:
        return self._folder is not None

    def of_variant(self, name: str) -> "IrDump":
        """Returns the dump that goes on from here in a variant's own folder."""
        return IrDump(self._folder and self._folder / name, self._number)

    def module(self, step: str, module: Any) -> None:
        if self._folder:
            self.text(f"{self._number:02}-{step}.py", module.script())
        self._number += 1

    def text(self, name: str, content: str) -> None:
        if not self._folder:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_text(content, encoding="utf-8")
        except OSError as error:
            raise GorgonError(f"cannot write to {self._folder}: {error.strerror}; choose another --dump-ir") from error
