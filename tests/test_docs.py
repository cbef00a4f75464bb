"""Every relative link, anchor, repository path and module that the manual names must exist."""

import re
from collections import Counter
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("gorgon/**/*.md"))]
TOP_FOLDERS = ("gorgon", "tests", "benchmarks", "docs", ".ci")
PACKAGE_FOLDERS = [path.name for path in (ROOT / "gorgon").iterdir() if path.is_dir()]

# A word in capitals stands for a name of the reader's choice, and a numbered file is one of an IR dump.
_NOT_IN_THE_REPOSITORY = re.compile(r"[A-Z_]{3,}(?!\w*\.md)|[<>$]|(^|/)\d\d-")
# A header without a folder is left out, since it may be another project's, such as cuda.h.
_SOURCE_FILE = re.compile(r".*\.(py|c)|.*/.*\.h")
_WORD = re.compile(r"[\w.*/<>$-]+")
_MODULE = re.compile(r"(?:-m|from|import) ((?:gorgon|tests|benchmarks)(?:\.\w+)+)")


def tokens(page):
    """Returns the page's blocks, each followed by its inline parts."""
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


@cache
def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    parts = tokens(page)
    counts = Counter()
    found = set()
    for index, token in enumerate(parts):
        if token.type == "heading_open":
            title = "".join(child.content for child in parts[index + 1].children)
            slug = re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
            found.add(f"{slug}-{counts[slug]}" if counts[slug] else slug)
            counts[slug] += 1
    return found


@cache
def repository_paths():
    return [path.relative_to(ROOT).as_posix() for top in TOP_FOLDERS for path in (ROOT / top).rglob("*")]


def link_exists(page, link):
    address = urlsplit(link)
    if address.scheme:
        return True
    target = page.parent / unquote(address.path) if address.path else page
    return target.exists() and (not address.fragment or address.fragment in anchors(target))


def path_is_missing(word, in_prose):
    """A path from the root must exist as it is. In prose, the end of a path may stand for the whole."""
    if _NOT_IN_THE_REPOSITORY.search(word):
        return False
    first, slash, _ = word.partition("/")
    path = word.rstrip("/.")
    if slash and first in TOP_FOLDERS:
        return not any(ROOT.glob(path))
    if in_prose and (_SOURCE_FILE.fullmatch(word) or (slash and first in PACKAGE_FOLDERS)):
        return not any(fnmatch(each, f"*/{path}") for each in repository_paths())
    return False


def module_exists(name):
    path = ROOT / name.replace(".", "/")
    return path.with_suffix(".py").exists() or (path / "__init__.py").exists()


def missing_references(page):
    missing = []
    for token in tokens(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and not link_exists(page, link):
            missing.append(link)
        if token.type in ("code_inline", "fence"):
            in_prose = token.type == "code_inline"
            missing += [word for word in _WORD.findall(token.content) if path_is_missing(word, in_prose)]
            missing += [name for name in _MODULE.findall(token.content) if not module_exists(name)]
    return missing


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_what_a_page_names_exists(page):
    assert missing_references(page) == []


def test_each_kind_of_stale_reference_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `q4` format\n\n"
        "[good](#the-q4-format) [good](page.md) [good](https://example.com/gone) `gorgon/engine.py` `core/*.c`\n"
        "`gorgon/compiler/models/MODEL_TYPE.py` `dist/lib/` `python -m benchmarks.gpu`\n\n"
        "| stale |\n|---|\n"
        "| [a](gone.md) [b](page.md#gone) ![c](gone.svg) `tests/gone_*.py` `gone.py` `runtime/gone/` |\n\n"
        "```sh\npytest tests/gone\npython -m benchmarks.gone\n```\n"
    )
    links = ["gone.md", "page.md#gone", "gone.svg"]
    paths = ["tests/gone_*.py", "gone.py", "runtime/gone/", "tests/gone"]
    assert missing_references(page) == [*links, *paths, "benchmarks.gone"]
