"""Reads the settings in one of sentence-transformers' files, checking each value."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gorgon.checkpoints.embedders.tasks import optional_json
from gorgon.errors import GorgonError
from gorgon.support.files import one_line

_WORDS = {bool: "true or false", int: "a whole number", str: "a string", dict: "an object"}


@dataclass(frozen=True)
class Settings:
    fields: dict[str, Any]
    origin: str  # names the file in errors

    @classmethod
    def optional(cls, folder: Path | None, *names: str) -> Self:
        """Reads the first of the named files that the folder has."""
        return cls(optional_json(folder, *names), str(folder / names[0]) if folder else names[0])

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """Returns the value, or the default in the place of a null."""
        value = self.fields.get(key)
        if value is not None and type(value) is not kind:
            raise self.invalid(key, _WORDS[kind])
        return default if value is None else value

    def count(self, key: str) -> int | None:
        value = self.get(key, int)
        if value is not None and value < 1:
            raise self.invalid(key, "a positive whole number")
        return value

    def section(self, *keys: str) -> "Settings":
        """Returns the object under the first of the keys that is there."""
        key = next((key for key in keys if key in self.fields), keys[0])
        return Settings(self.get(key, dict, {}), f"{key} in {self.origin}")

    def refuse_all_but(self, *known: str) -> None:
        """Refuses any other setting that is in effect, since the results would silently differ."""
        for key, value in self.fields.items():
            if value and key not in known:
                raise self.refusal(key)

    def invalid(self, key: str, wanted: str) -> GorgonError:
        return GorgonError(f"{key} in {self.origin} is {self._shown(key)}; give {wanted}")

    def refusal(self, key: str) -> GorgonError:
        return GorgonError(
            f"{self.origin} sets {one_line(key, 80)} to {self._shown(key)}, which Gorgon does not implement; "
            "choose another model"
        )

    def _shown(self, key: str) -> str:
        return one_line(json.dumps(self.fields.get(key)), 80)
