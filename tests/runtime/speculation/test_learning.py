"""The learned drafter in the engine: what it gains, what it shares, and what is stored."""

import logging
import shutil
import stat
import struct

import numpy as np
import pytest

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.formats.learned import LEARNED_FILE
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from gorgon.runtime.speculation import warming
from tests.support import tiny
from tests.support.folders import snapshot

PROMPT = tiny.prompt(70)
LENGTH = 60
GREEDY = {"max_tokens": LENGTH, "ignore_eos": True, "repetition_penalty": 1.0}
SETTINGS = {
    "greedy": GREEDY,
    "seeded": {**GREEDY, "temperature": 0.8, "top_p": 0.9, "seed": 3},
    "penalised": {**GREEDY, "repetition_penalty": 2.0, "logit_bias": {5: 3.0}},
    "constrained": {**GREEDY, "response_format": {"type": "json_object"}, "temperature": 1.0, "seed": 1},
}


@pytest.fixture
def load(tiny_folder):
    return lambda **options: Engine(tiny_folder, "f32", **{"draft_rows": 8, **options})


def tables(engine):
    return np.array(engine.internals.library.state.learned[:])


@pytest.mark.parametrize("draft_rows", [None, 8])
def test_tokens_are_those_of_plain_decoding_whatever_it_has_learned(load, plain, draft_rows):
    prompts = [PROMPT, tiny.prompt(5, seed=1), PROMPT[:30]]
    with load(draft_rows=draft_rows) as engine:
        sources = set()
        for options in [*SETTINGS.values(), GREEDY]:
            outputs = engine.generate_many(prompts, **options)
            assert [out.token_ids for out in outputs] == [
                out.token_ids for out in plain.generate_many(prompts, **options)
            ]
            sources.update(*(output.sources for output in outputs))
        assert "learned" in sources
        successors = engine.internals.library.state.learned[..., 2:]
        successors[:] = np.random.default_rng(0).integers(300 << 11, size=successors.shape)
        assert engine.generate(PROMPT, **GREEDY).token_ids == plain.generate(PROMPT, **GREEDY).token_ids


def test_an_answer_is_foreseen_from_an_earlier_request(load):
    with load() as engine:
        first, second = (engine.generate(PROMPT, **GREEDY) for _ in range(2))
    assert second.steps < LENGTH / 5 < first.steps / 2


@pytest.mark.parametrize(("sharing", "cached_tokens"), [("prefixes", 64), ("none", 0)])
def test_without_sharing_a_request_teaches_nothing(load, sharing, cached_tokens):
    with load(sharing=sharing) as engine:
        _, second = (engine.generate(PROMPT, **GREEDY) for _ in range(2))
        assert not tables(engine).any()
    assert "learned" not in second.sources
    assert second.cached_tokens == cached_tokens


def test_a_named_drafter_runs_without_it(load):
    with load(speculation="lookup") as engine:
        engine.generate(PROMPT, **GREEDY)
        assert not tables(engine).any()
        assert engine.drafter_note == "lookup"


def test_nothing_is_stored_unless_a_file_is_named(load, gorgon_home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with load() as engine:
        before = snapshot(gorgon_home)
        engine.generate(PROMPT, **GREEDY)
    assert snapshot(gorgon_home) == before
    assert not list(tmp_path.iterdir())
    with load() as engine:
        assert not tables(engine).any()


def test_a_named_file_keeps_it_for_the_next_load(load, tmp_path):
    path = tmp_path / "appris à garder.bin"
    with load(learned_file=path) as engine:
        engine.generate(PROMPT, **GREEDY)
        known = tables(engine)
    assert list(tmp_path.iterdir()) == [path]
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    content = path.read_bytes()
    with load(learned_file=path, sharing="prefixes") as engine:
        assert np.array_equal(tables(engine), known)
        assert engine.generate(PROMPT, **GREEDY).steps < LENGTH / 5
    assert path.read_bytes() == content


def _with_word(content, offset, value):
    return content[:offset] + struct.pack("<I", value) + content[offset + 4 :]


def test_a_file_that_is_not_ours_is_refused_and_left_alone(load, tmp_path):
    path = tmp_path / "learned"
    with load(learned_file=path) as engine:
        engine.generate(PROMPT, max_tokens=3)
    good = path.read_bytes()
    faults = [
        (b"my notes, which are long enough for a header", "no file of the learned drafter"),
        (b"", "no file of the learned drafter"),
        (_with_word(good, 8, 2), "format version 2"),
        (_with_word(good, 12, 32000), "another vocabulary"),
        (good[:-1], "damaged"),
        (_with_word(good, 24, 2**31), "damaged"),
    ]
    for content, message in faults:
        path.write_bytes(content)
        with pytest.raises(GorgonError, match=message):
            load(learned_file=path)
        assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learned_file": "missing/file"}, "folder that exists"),
        ({"learned_file": "."}, "cannot read"),
        ({"learned_file": "file", "speculation": "off"}, "learns nothing"),
        ({"sharing": "some"}, "sharing"),
    ],
)
def test_bad_settings_are_named(load, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(GorgonError, match=message):
        load(**options)


def test_a_file_that_cannot_be_written_at_the_end_is_reported(load, tmp_path, caplog):
    (tmp_path / "gone").mkdir()
    with load(learned_file=tmp_path / "gone" / "file"):
        (tmp_path / "gone").rmdir()
    assert "is not kept" in caplog.text


def test_a_first_load_warms_it_and_later_ones_reuse_that(load, monkeypatch, caplog):
    monkeypatch.setattr(warming, "_TEXTS", 16)  # so that the texts end it, and not the clock
    monkeypatch.setenv("GORGON_WARM_SECONDS", "600")
    with caplog.at_level(logging.WARNING), load() as engine:
        warmed = tables(engine)
        engine.generate(PROMPT, **GREEDY)
    assert warmed[0].any(axis=1).sum() > 10
    with caplog.at_level(logging.WARNING), load() as engine:
        assert np.array_equal(tables(engine), warmed)  # and so without the request's answer
    assert caplog.text.count("Warming the drafter") == 1
    assert "learned" in {entry.kind for entry in Cache().entries()}

    monkeypatch.setenv("GORGON_WARM_SECONDS", "601")
    monkeypatch.setenv("GORGON_JIT_POLICY", "READONLY")
    with load() as engine:
        assert not tables(engine).any()
    monkeypatch.setenv("GORGON_WARM_SECONDS", "soon")
    with pytest.raises(GorgonError, match="GORGON_WARM_SECONDS is 'soon'"):
        load()


def test_warming_runs_a_step_even_if_loading_takes_all_of_its_time(load, monkeypatch):
    monkeypatch.setenv("GORGON_WARM_SECONDS", "1e-9")
    with load() as engine:
        assert tables(engine).any()


@pytest.mark.slow
def test_a_bundle_is_warmed_and_can_be_replaced(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_WARM_SECONDS", "1")
    for _ in range(2):
        write_bundle(ModelBuild.make(tiny_folder), tmp_path / "bundle")
    moved = shutil.move(tmp_path / "bundle", tmp_path / "moved")
    with Engine(moved) as engine:
        assert tables(engine).any()
    (moved / LEARNED_FILE).write_bytes(b"")
    with pytest.raises(GorgonError, match="missing or damaged"):
        Engine(moved)


def test_a_gpu_learns_saves_and_restores(gpu, tmp_path):
    bundle = gpu("dense").bundle
    prompt = tiny.prompt(9)
    outputs = []
    for _ in range(2):
        with Engine(bundle, draft_rows=6, learned_file=tmp_path / "learned") as engine:
            outputs.append(engine.generate(prompt, max_tokens=12, ignore_eos=True))
    assert outputs[0].token_ids == outputs[1].token_ids
    assert outputs[1].steps < outputs[0].steps
    assert "learned" in outputs[1].sources
