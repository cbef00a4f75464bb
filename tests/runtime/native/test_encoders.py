"""The embedded runtime runs the text of a model that sees images, and no encoder."""

import json

import pytest

from gorgon import Engine
from gorgon.formats.embedder import EmbedderSpec
from gorgon.packaging.apps.text_export import TEXT_TABLE
from tests.runtime.images import test_large_image
from tests.runtime.native.binding import NativeError
from tests.runtime.native.support import make_bundle, seal
from tests.support.families.cases_siglip import IDEFICS3


def test_text_runs_without_a_look_at_the_towers_weights(runtime, saved, tmp_path):
    bundle = make_bundle(saved(IDEFICS3)[1], tmp_path)
    (bundle / "vision.safetensors").write_bytes(b"listed, and then removed")
    seal(bundle)
    (bundle / "vision.safetensors").unlink()
    prompt = "Once upon a time"
    with Engine(bundle) as engine:
        expected = engine.generate(prompt, max_tokens=6, temperature=0).token_ids
    with runtime.open(bundle) as model, model.session() as session:
        assert session.generate(prompt, max_tokens=6, temperature=0).token_ids == expected


@pytest.mark.slow
def test_text_runs_in_a_library_whose_rows_were_raised_for_an_image(runtime, saved, tmp_path):
    bundle = make_bundle(saved(test_large_image.CASE)[1], tmp_path)
    prompt = "Once upon a time, " * 22  # more than one chunk
    with Engine(bundle) as engine:
        assert engine.manifest.limits.rows > engine.manifest.limits.outputs > 0
        expected = engine.generate(prompt, max_tokens=20, temperature=0).token_ids
    with runtime.open(bundle) as model, model.session() as session:
        assert session.generate(prompt, max_tokens=20, temperature=0).token_ids == expected


def test_a_decoder_that_only_embeds_is_refused_by_name(runtime, copied):
    EmbedderSpec("embed", 8, ("lasttoken",), generates=True).write(copied)
    seal(copied)
    with runtime.open(copied):
        pass
    (copied / TEXT_TABLE).unlink()  # which is written only for a model that generates
    seal(copied)
    with pytest.raises(NativeError, match="is of an embedder and this runtime only generates text"):
        runtime.open(copied)


def test_an_encoder_is_refused_by_name(runtime, copied):
    path = copied / "manifest.json"
    fields = json.loads(path.read_text()) | {"encoder": {"origin": "target"}, "tensors": [], "entries": []}
    path.write_text(json.dumps(fields))
    with pytest.raises(NativeError, match="is of an encoder and this runtime only generates text"):
        runtime.open(copied)
