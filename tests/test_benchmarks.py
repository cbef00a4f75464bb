"""The command that rewrites the tables of docs/benchmarks.md. It runs as a process, since it sets GORGON_DEVICE."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from gorgon.support.host import default_isa

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"


def test_a_section_rewrites_its_table_and_nothing_else(tmp_path):
    page = Path(shutil.copy(PAGE, tmp_path))
    command = [sys.executable, "-m", "benchmarks.tables", "templates", "--page", page, "--cpu", "A made-up CPU"]
    subprocess.run(command, cwd=ROOT, check=True)
    marked = re.compile(r"<!-- table: templates -->(.*?)<!-- end -->", re.DOTALL)
    before, after = (marked.split(path.read_text(encoding="utf-8")) for path in (PAGE, page))
    assert after[::2] == before[::2]
    assert re.search(rf"\| 1,000 \| \d+ ms \|\n\n\*A made-up CPU, variant `{default_isa()}`, \d+ thread", after[1])


def test_the_page_has_one_place_for_each_table():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "benchmarks").glob("*.py"))
    places = re.findall(r"<!-- table: (\S+) -->", PAGE.read_text(encoding="utf-8"))
    assert sorted(places) == sorted(re.findall(r'\bTable\(\s*"(\S+)"', sources))


def test_the_chart_reads_only_generated_tables(tmp_path):
    """The GPU's table is not generated, and has the same columns as the CPU's."""
    read_rows = runpy.run_path(str(ROOT / "benchmarks" / "page.py"))["read_rows"]
    head = "| task | ratio |\n|---|---|\n"
    generated = f"<!-- table: cpu -->\n\n{head}| decode | 2x |\n| chat | 4x |\n\n*A caption.*\n\n<!-- end -->"
    page = tmp_path / "page.md"
    page.write_text(f"{generated}\n\n{head}| prefill | 3x |\n", encoding="utf-8")
    assert read_rows(page, ("task", "ratio")) == [["decode", "2x"], ["chat", "4x"]]
