"""`suppress_tokens` of generation_config.json, in transformers, the Python engine and the C runtime."""

import json
import shutil

import pytest
import torch

from gorgon import Engine
from gorgon.formats.manifest import Manifest
from gorgon.packaging.apps.text_export import export_text
from tests.runtime.native.binding import NativeError
from tests.runtime.native.support import GREEDY, HOT, make_bundle, outcome, seal
from tests.support import tiny

PROMPT = "abc abc abc"


def with_settings(source, folder, **settings):
    shutil.copytree(source, folder)
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def test_suppressed_tokens_are_never_written(runtime, tiny_model, tiny_folder, plain, tmp_path):
    usual = plain.generate(PROMPT, **GREEDY).token_ids
    suppressed = [*usual[:10], *range(100, 200), 10**6]
    folder = with_settings(tiny_folder, tmp_path / "model", suppress_tokens=suppressed)
    prompt = torch.tensor([plain.tokenizer.encode(PROMPT)])
    spare_rows = list(range(tiny.TOKENS, tiny.CONFIG["vocab_size"]))
    expected = tiny_model.generate(
        prompt, max_new_tokens=len(usual), do_sample=False, eos_token_id=-1, suppress_tokens=suppressed + spare_rows
    )[0, prompt.shape[1] :].tolist()
    (tmp_path / "bundle").mkdir()
    bundle = make_bundle(folder, tmp_path / "bundle")

    with Engine(bundle, speculation="off") as engine, Engine(bundle, speculation="lookup") as drafting:
        assert engine.generate(PROMPT, **GREEDY).token_ids == expected != usual
        with runtime.open(bundle) as model, model.session() as session:
            for options in (GREEDY, HOT, {**HOT, "logit_bias": {usual[0]: 1e30, 5: 2.0}}):
                # Lookup proposes the prompt's tokens, which are suppressed.
                prompt = plain.tokenizer.decode(range(100, 110)) * 3
                answer = engine.generate(prompt, **options)
                assert not set(answer.token_ids) & set(suppressed)
                assert outcome(drafting.generate(prompt, **options)) == outcome(answer)
                assert outcome(session.generate(prompt, **options)) == outcome(answer)


def test_suppressed_tokens_and_biases_share_their_room(runtime, bundle, tmp_path):
    folder = with_settings(bundle, tmp_path / "bundle", suppress_tokens=[7, 8, 9])
    export_text(folder, folder, check=False)
    seal(folder)
    with runtime.open(folder) as model, model.session() as session:
        room = Manifest.read(folder).limits.biases - 3
        with pytest.raises(NativeError, match=f"logit_bias is {room + 1}; give a number from 0 to {room}"):
            session.generate(PROMPT, logit_bias=dict.fromkeys(range(room + 1), 1.0))


def test_a_setting_that_is_not_applied_is_named(bundle, tmp_path, caplog):
    folder = with_settings(bundle, tmp_path / "bundle", no_repeat_ngram_size=3, num_beams=1, use_cache=False)
    seal(folder)
    Engine(folder, speculation="off").close()
    assert caplog.messages == ["Gorgon does not apply these generation settings of tiny: no_repeat_ngram_size"]
