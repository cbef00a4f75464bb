"""The command that rewrites the tables of docs/benchmarks.md. It runs as a process, since it sets GORGON_DEVICE."""

import math
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import random_shapes
from benchmarks.random_gguf import TYPES
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.layers.weights import Store
from gorgon.compiler.models import build_model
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


@pytest.mark.parametrize(("name", "billions"), [("LFM2-1.2B", 1.17), ("Gemma 4 E2B", 4.63)])
def test_a_random_model_has_the_published_size_and_gorgon_takes_its_file(name, billions, tmp_path):
    model = random_shapes.MODELS[name]
    assert round(sum(math.prod(shape) for _, shape, _ in model.tensors(*TYPES["q4"])) / 1e9, 2) == billions
    path = tmp_path / "model.gguf"
    random_shapes.write(path, replace(model, vocabulary=300, hidden=256, width=32), "q4")
    assert len(build_model(Checkpoint.open(path).config, Store("target", "f32")).layers) == model.layers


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
