"""Finds where each value of a JSON file stands, so that an error can point at it."""

import json
import re
from pathlib import Path
from typing import TypeAlias

from gorgon.errors import GorgonError
from gorgon.support.files import read_text

Keys: TypeAlias = tuple[str | int, ...]

_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[{}\[\],:]|[^\s{}\[\],:"]+')


class Places:
    """The line of each value in a file of valid JSON.

    A key that an object repeats is refused, since JSON readers keep only the last.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines: dict[Keys, int] = {}
        keys: list[str | int] = []
        in_object: list[bool] = []
        previous = ""
        for line, text in enumerate(read_text(path).split("\n"), start=1):
            for token in _TOKEN.findall(text):
                if token in ("}", "]"):
                    del keys[-1], in_object[-1]
                elif in_object and in_object[-1] and previous in ("{", ","):
                    keys[-1] = json.loads(token)
                    first = self._lines.get(tuple(keys))
                    self._lines[tuple(keys)] = line
                    if first:
                        raise self.error(tuple(keys), f"repeats the key on line {first}; keep one of the two")
                elif token == ",":
                    keys[-1] = "" if in_object[-1] else int(keys[-1]) + 1
                elif token != ":":
                    self._lines.setdefault(tuple(keys), line)
                    if token in ("{", "["):
                        keys.append(0)
                        in_object.append(token == "{")
                previous = token

    def error(self, keys: Keys, problem: str) -> GorgonError:
        """Returns an error that points at a key's line, or for a missing key at the object that lacks it."""
        line = next(self._lines[keys[:depth]] for depth in range(len(keys), -1, -1) if keys[:depth] in self._lines)
        return GorgonError(f"{self.path}, line {line}: {spell(keys)} {problem}")


def spell(keys: Keys) -> str:
    """Writes a path of keys in the form `model_list[0].model_id`."""
    steps = (f".{key}" if isinstance(key, str) and key.isidentifier() else json.dumps([key]) for key in keys)
    return "".join(steps).removeprefix(".")
