"""The generated tables of docs/benchmarks.md. Each lies between `<!-- table: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
FIGURES = ("measure", "figure")  # the columns of a table of unrelated figures


@dataclass(frozen=True)
class Table:
    name: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]

    def render(self) -> str:
        header, *rows = (f"| {' | '.join(cells)} |" for cells in (self.columns, *self.rows))
        return "\n".join([header, "|---" * len(self.columns) + "|", *rows])


def write_table(page: Path, table: Table, caption: str) -> None:
    """Replaces the table of that name, and leaves the rest of the page as it is now."""
    marked = re.compile(rf"(<!-- table: {table.name} -->\n).*?(<!-- end -->)", re.DOTALL)
    body = f"\n{table.render()}\n\n*{caption}*\n\n"
    text, count = marked.subn(lambda found: found[1] + body + found[2], page.read_text(encoding="utf-8"))
    if count != 1:
        raise SystemExit(f"{page} has {count} places for the table {table.name!r}; give it one")
    page.write_text(text, encoding="utf-8")


def read_rows(page: Path, columns: Sequence[str]) -> list[list[str]]:
    """Returns the rows of all the generated tables that have those columns."""
    rows = []
    for block in re.findall(r"<!-- table: \S+ -->\n\n((?:\|.*\n)+)", page.read_text(encoding="utf-8")):
        cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in block.splitlines()]
        if cells[:1] == [list(columns)]:
            rows += cells[2:]
    return rows
