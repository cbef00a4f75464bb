"""A GGUF on the Hub is judged by its header before it is downloaded."""

import pytest

from gorgon import GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from tests.support.folders import snapshot
from tests.support.gguf_models import llama, write
from tests.support.hub import mock_hub


@pytest.fixture
def publish(tmp_path, monkeypatch):
    def publish(changes, **options):
        metadata, tensors = llama()
        (tmp_path / "made").mkdir()
        write(tmp_path / "made" / "my model [v2]-F16.gguf", metadata | changes, tensors, **options)
        server.repos["org/gguf"] = {f"sub/{name}": body for name, body in snapshot(tmp_path / "made").items()}

    with mock_hub({}, tmp_path / "hub", monkeypatch) as server:
        yield publish


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 6, "small_first_shard": True}])
@pytest.mark.parametrize(
    "changes", [{"general.architecture": "novel"}, {"tokenizer.ggml.pre": "novel"}, {"tokenizer.ggml.model": "novel"}]
)
def test_what_the_header_rules_out_is_not_downloaded(publish, tmp_path, changes, options):
    publish(changes, **options)
    with pytest.raises(GorgonError, match=r"org/gguf/sub/my model.*novel"):
        Checkpoint.open("org/gguf:F16")
    assert list(tmp_path.glob("hub/*/blobs/*")) == []


@pytest.mark.parametrize("options", [{}, {"split_max_tensors": 6, "small_first_shard": True}])
def test_a_sound_one_is(publish, tmp_path, options):
    publish({}, **options)
    assert Checkpoint.open("org/gguf:F16").fingerprint() == Checkpoint.open(tmp_path / "made").fingerprint()
