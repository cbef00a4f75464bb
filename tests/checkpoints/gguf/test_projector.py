"""Finding a GGUF's projector, beside it or on the Hub, and doing without one."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from gorgon import GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.hub.gguf_files import projectors
from gorgon.formats.images import read_settings
from gorgon.packaging.models.parts import downloads
from tests.support.folders import snapshot
from tests.support.gguf_models import llama, write
from tests.support.gguf_mutations import ODD_VALUES
from tests.support.hub import mock_hub

WIDTH = 8
INNER = 12
FIRST_MLP = "model.vision_model.encoder.layers.0.mlp.fc1.weight"


def smolvlm(path):
    metadata, tensors = llama()
    metadata["tokenizer.ggml.tokens"] = ["<fake_token_around_image>", *metadata["tokenizer.ggml.tokens"][1:]]
    return write(path, metadata, tensors)


def projector(text_width=32, up="ffn_up", down="ffn_down"):
    metadata = {
        "general.architecture": "clip",
        "clip.projector_type": "idefics3",
        "clip.vision.projection_dim": text_width,
        "clip.vision.image_size": 12,
        "clip.vision.patch_size": 3,
        "clip.vision.embedding_length": WIDTH,
        "clip.vision.block_count": 1,
        "clip.vision.attention.head_count": 2,
        "clip.vision.attention.layer_norm_epsilon": 1e-6,
        "clip.vision.image_mean": [0.5] * 3,
        "clip.vision.image_std": [0.5] * 3,
        "clip.vision.projector.scale_factor": 2,
    }
    shapes = {f"v.blk.0.attn_{part}": (WIDTH, WIDTH) for part in ("q", "k", "v", "out")}
    shapes |= dict.fromkeys(["v.blk.0.ln1", "v.blk.0.ln2", "v.post_ln"], (WIDTH,))
    shapes |= {f"v.blk.0.{up}": (INNER, WIDTH), f"v.blk.0.{down}": (WIDTH, INNER), "v.patch_embd": (WIDTH, 3, 3, 3)}
    sizes = {f"{name}.weight": shape for name, shape in shapes.items()}
    sizes |= {f"{name}.bias": shape[:1] for name, shape in shapes.items()}
    sizes |= {"v.position_embd.weight": (16, WIDTH), "mm.model.fc.weight": (text_width, 4 * WIDTH)}
    rng = np.random.default_rng(0)
    return metadata, {name: (Kind.F32, rng.normal(size=shape).astype(np.float32)) for name, shape in sizes.items()}


def assert_text_only(checkpoint, cause):
    assert checkpoint.config["model_type"] == "llama"
    with pytest.raises(GorgonError, match=cause):
        read_settings(checkpoint.text_folder)


def test_a_projector_that_comes_later_adds_the_tower_to_the_same_text_model(tmp_path):
    path = smolvlm(tmp_path / "model.gguf")
    alone = Checkpoint.open(path)
    assert_text_only(alone, r"model.gguf has no mmproj file beside it.*; .*put its mmproj\*.gguf")
    write(tmp_path / "mmproj-model.gguf", *projector())
    seeing = Checkpoint.open(tmp_path)
    assert seeing.config["model_type"] == read_settings(seeing.text_folder).processor == "idefics3"
    assert seeing.config["text_config"] == alone.config
    assert (seeing.shapes, seeing.fingerprint()) == (alone.shapes, alone.fingerprint())


def test_other_models_in_the_folder_do_not_take_the_projector(tmp_path):
    write(tmp_path / "mmproj-a.gguf", *projector(text_width=64))
    assert read_settings(Checkpoint.open(write(tmp_path / "llama.gguf", *llama())).text_folder) is None
    path = smolvlm(tmp_path / "a.gguf")
    assert_text_only(Checkpoint.open(path), "mmproj-a.gguf is the projector of another model")
    write(tmp_path / "mmproj-b.gguf", *projector())
    assert Checkpoint.open(path).vision_checkpoint().name == "mmproj-b.gguf"


@pytest.mark.parametrize(("up", "down"), [("ffn_up", "ffn_down"), ("ffn_down", "ffn_up")])
def test_the_first_converters_swapped_names_are_read(tmp_path, up, down):
    metadata, tensors = projector(up=up, down=down)
    write(tmp_path / "mmproj.gguf", metadata, tensors)
    tower = Checkpoint.open(smolvlm(tmp_path / "model.gguf")).vision_checkpoint()
    np.testing.assert_array_equal(tower.read(FIRST_MLP, slice(2, 5)), tensors[f"v.blk.0.{up}.weight"][1][2:5])


def test_a_faulty_projector_leaves_the_text(tmp_path, monkeypatch):
    path = smolvlm(tmp_path / "model.gguf")
    file = tmp_path / "mmproj.gguf"
    metadata, tensors = projector()
    write(file, metadata | {"clip.projector_type": "novel"}, tensors)
    assert_text_only(Checkpoint.open(path), "projector type 'novel'")
    write(file, metadata, tensors | {"v.deepstack.0.weight": tensors["v.post_ln.weight"]})
    assert_text_only(Checkpoint.open(path), "v.deepstack.0.weight")
    file.write_bytes(file.read_bytes()[:-200])
    assert_text_only(Checkpoint.open(path), "cut short")
    monkeypatch.setenv("GORGON_JIT_POLICY", "OFF")
    for key in metadata:
        for value in ODD_VALUES:
            write(file, metadata | {key: value}, tensors)
            assert Checkpoint.open(path).config["model_type"] in ("llama", "idefics3")


@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("m-Q8_0.gguf", ["mmproj-m-f16.gguf", "mmproj-m-F32.gguf", "mmproj-m-Q8_0.gguf"]),
        ("gemma-3-4b-it-Q4_0.gguf", ["gemma-3-4b-it.mmproj-Q8_0.gguf", "mmproj-medgemma-4b-F16.gguf"]),
        ("Q4/m.gguf", ["Q4/mmproj-F32.gguf", "mmproj-F16.gguf"]),
    ],
)
def test_the_nearest_projector_comes_first(model, names):
    assert projectors([model, "Q8/mmproj.gguf", "._mmproj.gguf", "mmproj.txt", *reversed(names)], model) == names


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))  # every mock repository has the same commit
    made = tmp_path / "made"
    made.mkdir()
    smolvlm(made / "model-F16.gguf")
    write(made / "mmproj-F16.gguf", *projector())
    with mock_hub({"org/gguf": snapshot(made)}, tmp_path / "hub", monkeypatch) as server:
        yield server


def test_a_projector_on_the_hub_is_downloaded_for_the_first_image(hub, tmp_path):
    first = Checkpoint.open("org/gguf")
    assert first.config["model_type"] == "idefics3"
    assert not list(tmp_path.glob("hub/*/snapshots/*/mmproj*"))
    hub.requests.clear()
    assert Checkpoint.open("org/gguf").text_folder == first.text_folder and not hub.requests
    assert first.vision_checkpoint().read(FIRST_MLP).shape == (INNER, WIDTH)
    hub.requests.clear()
    later = Checkpoint.open("org/gguf")
    assert later.text_folder == first.text_folder and later.vision_checkpoint().shapes and not hub.requests
    assert [download.names for download in downloads()] == [{"model-F16.gguf", "mmproj-F16.gguf"}]


def test_a_projector_that_the_hub_withholds_is_asked_for_again(hub):
    hub.lost.add("mmproj-F16.gguf")
    assert_text_only(Checkpoint.open("org/gguf"), "org/gguf")
    hub.lost.clear()
    assert Checkpoint.open("org/gguf").config["model_type"] == "idefics3"
