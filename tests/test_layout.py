"""What the layout promises beyond the import rules of pyproject.toml."""

import re
from pathlib import Path

import gorgon

PACKAGE = Path(gorgon.__file__).parent
SOURCE_SUFFIXES = {".py", ".c", ".h", ".html", ".java", ".swift"}
VENDOR = re.compile(r"cuda|nvidia|nvrtc|nvcc|\bptx\b|\bsm_\d", re.IGNORECASE)


def test_only_the_registry_and_help_texts_name_cuda_outside_its_folders():
    lines = {}
    for path in PACKAGE.rglob("*"):
        relative = path.relative_to(PACKAGE)
        if path.suffix in SOURCE_SUFFIXES and "cuda" not in relative.parts:
            if found := [line.strip() for line in path.read_text("utf-8").splitlines() if VENDOR.search(line)]:
                lines[relative.as_posix()] = found

    assert lines.pop("formats/backends.py") == ['"cuda": "model.cuda",']
    assert {name.partition("/")[0] for name in lines} == {"cli"}
    help_text = re.compile(r'"auto, cpu or cuda\."|^"cuda, for every NVIDIA GPU')
    assert [line for found in lines.values() for line in found if not help_text.search(line)] == []
