"""The tree of operations that a chat template becomes. They are described in runtime/native/text/template.h."""

import enum
from collections.abc import Sequence

from gorgon.packaging.apps.text_export.table import NONE, Section, Table

Op = enum.IntEnum(
    "Op",
    "NOTHING CHAIN WRITE IF FOR BREAK CONTINUE SET SET_FIELD AND OR CHOOSE COLLECT SELECT CAPTURE MACRO CALL VARIABLE "
    "UNSUPPORTED RAISE CONSTANT INTEGER STRING IS NOT EQUAL LESS IN ADD SUBTRACT MULTIPLY DIVIDE MODULO ITEM GET SLICE "
    "RANGE LENGTH LIST TEXT STRIP AFFIX SPLIT JOIN CASE DATE",
    start=0,
)
Kind = enum.IntEnum("Kind", "UNDEFINED NONE FALSE TRUE INTEGER STRING LIST DICT NAMESPACE MACRO", start=0)

NOTHING = 0  # the row that stands for None, or no statement
# No template can spell a name with a space.
LOOP_ITEMS = "loop items"
LOOP_INDEX = "loop index"
ITEM = "selected item"
FIXED_VARIABLES = ("messages", LOOP_ITEMS, LOOP_INDEX)


class TemplateProgram:
    """Adds nodes to a table. Each method returns its node's row."""

    def __init__(self, table: Table) -> None:
        self.variables = {name: slot for slot, name in enumerate(FIXED_VARIABLES)}
        self._table = table
        self.node(Op.NOTHING)

    def node(self, operation: Op, first: int = 0, second: int = 0, third: int = 0, *, value: int = 0) -> int:
        return self._table.add(Section.NODES, operation, value, first, second, third)

    def slot(self, name: str) -> int:
        return self.variables.setdefault(name, len(self.variables))

    def variable(self, name: str) -> int:
        return self.node(Op.VARIABLE, value=self.slot(name))

    def assign(self, name: str, row: int) -> int:
        return self.node(Op.SET, row, value=self.slot(name))

    def chain(self, rows: Sequence[int]) -> int:
        rest = NOTHING
        for row in reversed(rows):
            rest = self.node(Op.CHAIN, row, rest)
        return rest

    def collect(self, kind: Kind, rows: Sequence[int]) -> int:
        return self.node(Op.COLLECT, self.chain(rows), value=kind)

    def select(self, items: int, test: int, result: int, name: str = ITEM) -> int:
        return self.node(Op.SELECT, items, test, result, value=self.slot(name))

    def is_kind(self, row: int, *kinds: Kind) -> int:
        return self.node(Op.IS, row, value=sum(1 << kind for kind in kinds))

    def undefined(self) -> int:
        return self.node(Op.CONSTANT, value=Kind.UNDEFINED)

    def constant(self, value: object) -> int:
        if value is None:
            return NOTHING
        if isinstance(value, bool):
            return self.node(Op.CONSTANT, value=Kind.TRUE if value else Kind.FALSE)
        if isinstance(value, int) and abs(value) < 2**31:
            return self.node(Op.INTEGER, value=value & NONE)
        if isinstance(value, str) and not any("\ud800" <= character <= "\udfff" for character in value):
            return self.node(Op.STRING, value=self._table.string(value))
        return self.unsupported(f"the constant {value!r}")

    def unsupported(self, feature: str) -> int:
        """Adds a node that fails if a chat reaches it. Most such nodes serve tools, so no plain chat does."""
        return self.node(Op.UNSUPPORTED, value=self._table.string(feature))
