"""The policy for libraries without a planner, on the first release's bundles."""

import pytest

from gorgon import Engine
from gorgon.formats.state import PLANNER
from tests.release.answers import GREEDY, TEXT
from tests.release.support import RELEASES, x86_64_linux
from tests.support.drafters.watching import watch

pytestmark = x86_64_linux

BUNDLES = next(release for release in RELEASES if release.name == "c4d1eaf") / "bundles"


def drafting_share(engine, answers):
    """Returns the share of the steps in which the drafter ran."""
    seen = watch(engine)
    steps = sum(engine.generate(f"{TEXT}{number}", **GREEDY).steps for number in range(answers))
    return sum(not path for _, path, _ in seen.drafts) / steps


def test_a_useless_drafter_is_paused_and_a_recovered_one_comes_back():
    with Engine(BUNDLES / "eagle3") as engine:
        assert PLANNER not in engine.manifest.capabilities
        library = engine.internals.library
        real_call = library.call
        token_limit = library.state.token_limit[0]

        def garbled_call(entry_point, sequences, level=0):
            """The drafter may propose only the first few ids, which the model never says."""
            library.state.token_limit[0] = 2 if entry_point.startswith("expand") else token_limit
            real_call(entry_point, sequences, level)

        library.call = garbled_call
        drafting_share(engine, answers=5)
        assert 0 < drafting_share(engine, answers=10) < 0.06
        library.call = real_call
        drafting_share(engine, answers=20)
        assert drafting_share(engine, answers=5) > 0.8


def test_lookup_saves_steps_unasked():
    with Engine(BUNDLES / "model") as engine:
        output = engine.generate(TEXT * 3, **GREEDY, logit_bias={70: 100.0})
    assert output.steps < GREEDY["max_tokens"] / 3
    assert set(output.sources) == {"target", "lookup"}


@pytest.mark.parametrize("sequences", [1, 40])
def test_a_fixed_tree_is_verified_whole_however_dear_rows_are(sequences):
    with Engine(BUNDLES / "eagle3") as engine:
        seen = watch(engine)
        engine.generate_many(["A"] * sequences, max_tokens=6, ignore_eos=True, medusa_choices=[[0], [9], [0, 1]])
    assert [len(paths) for _, paths in seen.trees[:sequences]] == [3] * sequences


def test_a_named_drafter_drafts_on_every_step():
    with Engine(BUNDLES / "model", speculation="model") as engine:
        seen = watch(engine)
        output = engine.generate(TEXT * 3, **GREEDY)
    assert len(seen.trees) >= output.steps - 1  # the last step may have no room for a draft


def test_draft_rows_fixes_the_trees():
    with Engine(BUNDLES / "eagle3", draft_rows=9) as engine:
        seen = watch(engine)
        engine.generate(TEXT, **GREEDY)
    assert [len(paths) for _, paths in seen.trees[:5]] == [8] * 5
