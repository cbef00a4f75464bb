"""Builds a text table. Its layout is described in runtime/native/text/table.h."""

import enum
import struct
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from itertools import accumulate, chain

import numpy as np

MAGIC = b"GORGONTX"
VERSION = 2
LONGEST_WORDS_VERSION = 3  # only for a table with that stage, so that older runtimes still read all others
NONE = 2**32 - 1
MAX_STAGES = 32
MAX_VARIABLES = 1024
MAX_CONTROLS = 0x40000
FIRST_ALIAS = 0x140000 + MAX_CONTROLS

Section = enum.IntEnum(
    "Section",
    "SETTINGS DEFAULTS STRING_BYTES STRING_STARTS BOUNDARIES CLASSES TOKENS STOP_IDS PREFIX_IDS SUFFIX_IDS STAGES "
    "ADDED ADDED_NORMAL PATTERNS DECOMPOSITIONS COMBINING COMPOSITIONS BYTE_IDS CHARACTER_IDS MERGE_STARTS MERGES "
    "WORDS CONTROLS RESPELLINGS NODES SUPPRESSED_IDS",
    start=0,
)

# The characters at which membership flips, in rising order.
CharacterClass = tuple[int, ...]


class NotExportable(Exception):
    """Names a part of a tokenizer or chat template that the embedded runtime would not reproduce exactly."""


@dataclass
class TableSettings:
    byte_level: bool = False
    fuse_unknown: bool = False
    unknown_id: int = NONE
    space_class: int = 0
    word_class: int = 0
    trim_class: int = 0
    variable_count: int = 0


class Table:
    def __init__(self) -> None:
        self.settings = TableSettings()
        self.takes_longest_words = False
        self.rows: dict[Section, list[tuple[int, ...]]] = {section: [] for section in Section}
        self._strings: dict[bytes, int] = {}
        self._classes: dict[CharacterClass, int] = {}
        self.character_class(())

    def add(self, section: Section, *row: int) -> int:
        """Appends a row and returns its index."""
        self.rows[section].append(row)
        return len(self.rows[section]) - 1

    def add_column(self, section: Section, values: Iterable[int]) -> None:
        self.rows[section] += zip(values)

    def add_by_text(self, section: Section, rows: Iterable[tuple[bytes, *tuple[int, ...]]]) -> None:
        """Fills a section whose rows are searched by the text in their first column."""
        self.rows[section] = [(self.string(row[0]), *row[1:]) for row in sorted(rows)]

    def string(self, text: str | bytes) -> int:
        return self._strings.setdefault(text.encode() if isinstance(text, str) else text, len(self._strings))

    def character_class(self, boundaries: CharacterClass) -> int:
        if boundaries not in self._classes:
            self._classes[boundaries] = self.add(Section.CLASSES, len(self.rows[Section.BOUNDARIES]), len(boundaries))
            self.add_column(Section.BOUNDARIES, boundaries)
        return self._classes[boundaries]

    def to_bytes(self) -> bytes:
        pool = b"".join(self._strings)
        rows = self.rows | {
            Section.SETTINGS: [astuple(self.settings)],
            Section.STRING_BYTES: list(struct.iter_unpack("<I", pool + bytes(-len(pool) % 4))),
            Section.STRING_STARTS: list(zip(accumulate(map(len, self._strings), initial=0))),
        }
        counts = [len(rows[section]) for section in Section]
        cells = chain.from_iterable(chain.from_iterable(rows[section] for section in Section))
        version = LONGEST_WORDS_VERSION if self.takes_longest_words else VERSION
        return seal(np.fromiter(chain(counts, cells), "<u4"), version)


def seal(words: np.ndarray, version: int = VERSION) -> bytes:
    """Puts the header before a table's row counts and rows."""
    checksum = (words * np.arange(1, 2 * len(words), 2, dtype=np.uint32)).sum(dtype=np.uint32)
    return MAGIC + struct.pack("<3I", version, len(MAGIC) // 4 + 3 + len(words), checksum) + words.tobytes()
