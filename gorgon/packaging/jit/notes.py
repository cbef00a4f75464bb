"""What a load has found out about drafters, kept in the JIT cache so that later loads need not find it out again."""

import contextlib
import json
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gorgon.cache import Cache, JitPolicy
from gorgon.errors import GorgonError
from gorgon.support.files import read_json

RETRY_SECONDS = 24 * 3600  # after a failure that may pass, such as a lost network or a full disk

_KIND = "note"
_FILE = "note.json"


@dataclass(frozen=True)
class Notes:
    """Without a cache nothing is remembered, as suits the commands that make bundles."""

    cache: Cache | None = None

    @property
    def may_fetch(self) -> bool:
        """A download is of no use to a load that may not compile."""
        return self.cache is None or self.cache.policy in (JitPolicy.ON, JitPolicy.REDO)

    def read(self, key: Mapping[str, Any]) -> str | None:
        if self.cache is None or self.cache.policy is JitPolicy.REDO:
            return None
        try:
            folder = Cache(self.cache.root, JitPolicy.READONLY).obtain(_KIND, key, _KIND, lambda _: None)
            note = read_json(folder / _FILE)
        except GorgonError:
            return None
        return note["text"] if time.time() < note["expires"] else None

    def write(self, key: Mapping[str, Any], text: str, seconds: float = math.inf) -> None:
        def build(folder: Path) -> None:
            (folder / _FILE).write_text(json.dumps({"text": text, "expires": time.time() + seconds}))

        if self.cache and self.may_fetch:
            with contextlib.suppress(GorgonError):  # a lost note costs only time
                Cache(self.cache.root, JitPolicy.REDO).obtain(_KIND, key, text, build)
