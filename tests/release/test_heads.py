"""Heads that a release trained load for their checkpoint, and draft as well as they did."""

import pytest

from gorgon import Engine
from tests.release.answers import FIXED_TREE, TEXT, spell
from tests.release.support import read_json, x86_64_linux

pytestmark = [x86_64_linux, pytest.mark.parametrize("kind", ["medusa", "chained", "eagle3"])]

_SPARE_STEPS = 2  # heads are rounded to 4 bits, and another rounding may lose a guess or two


def check(release, kind, **options):
    recorded = read_json(release / "answers.json")["heads"][kind]
    with Engine(release / "checkpoints" / "predictable", **options) as engine:
        output = engine.generate(TEXT, **FIXED_TREE)
    assert spell(output.token_ids) == recorded["tokens"]
    assert "drafter" in output.sources
    assert output.steps <= recorded["steps"] + _SPARE_STEPS


def test_heads_load_when_named(release, kind):
    [heads] = release.glob(f"home/heads/*/{kind}")
    check(release, kind, draft=heads)


def test_heads_are_found_under_gorgon_home(release, kind, install):
    [heads] = release.glob(f"home/heads/*/{kind}")
    install(heads)
    check(release, kind)
