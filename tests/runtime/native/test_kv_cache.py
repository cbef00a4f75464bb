"""The C runtime knows no K/V format, and takes the size of a page from the manifest."""

import pytest

from gorgon import Engine
from gorgon.packaging.apps.text_export import export_text
from gorgon.packaging.bundle import write_bundle
from gorgon.packaging.jit.build import ModelBuild
from tests.runtime.native.support import HOT, outcome, seal, text


@pytest.mark.slow
def test_a_q8_cache_gives_the_tokens_of_the_python_engine(runtime, tiny_folder, drafters, tmp_path):
    draft = drafters("eagle3-original")[0]
    write_bundle(ModelBuild.make(tiny_folder, "f32", "eagle3", draft, kv_cache="q8"), tmp_path)
    export_text(tmp_path, tmp_path, check=False)
    seal(tmp_path)
    with (
        Engine(tmp_path, speculation="off") as engine,
        runtime.open(tmp_path, "drafter", draft_rows=7) as model,
        model.session() as session,
    ):
        assert engine.manifest.kv_format == "q8"
        for prompt in (text(55, 2), text(300, 3)):
            assert outcome(session.generate(prompt, **HOT)) == outcome(engine.generate(prompt, **HOT))
            assert session.statistics.steps < HOT["max_tokens"] - 1
