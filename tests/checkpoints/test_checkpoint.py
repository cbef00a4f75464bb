"""Checkpoint folders written by safetensors and torch."""

import json
import os
import shutil
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.errors import GorgonError

RANDOM = np.random.default_rng(0)
WEIGHTS = {
    name: RANDOM.normal(size=shape).astype(ml_dtypes.bfloat16)
    for name, shape in {"embed.weight": (20, 8), "norm.weight": (8,), "up.weight": (12, 8)}.items()
}
INDEX = "model.safetensors.index.json"


def make(folder, tensors=WEIGHTS, file="model.safetensors", config=None):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config or {"model_type": "llama"}))
    if file == INDEX:
        files = {name: f"model-{number}-of-{len(tensors)}.safetensors" for number, name in enumerate(tensors, 1)}
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))
        for name, shard in files.items():
            save_file({name: tensors[name]}, folder / shard)
    elif file:
        save_file(tensors, folder / file)
    return Checkpoint.open(folder)


def refusal(action):
    with pytest.raises(GorgonError) as caught:
        action()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def assert_holds_weights(checkpoint):
    assert checkpoint.shapes == {name: tensor.shape for name, tensor in WEIGHTS.items()}
    for name, tensor in WEIGHTS.items():
        np.testing.assert_array_equal(checkpoint.read(name), tensor.astype(np.float32), strict=True)
        np.testing.assert_array_equal(checkpoint.read(name, slice(2, 5)), tensor[2:5].astype(np.float32), strict=True)


@pytest.mark.parametrize("file", ["model.safetensors", INDEX, "medusa_lm_head.safetensors", "heads.safetensors"])
def test_layouts(tmp_path, file):
    checkpoint = make(tmp_path / "tiny", file=file)
    assert (checkpoint.name, checkpoint.config) == ("tiny", {"model_type": "llama"})
    assert_holds_weights(checkpoint)
    assert "'absent'" in refusal(lambda: checkpoint.read("absent"))


def test_floats_widen_and_the_rest_stays(tmp_path):
    checkpoint = make(tmp_path, {name: np.ones(3, name) for name in ("float16", "float64", "int8", "int64", "bool")})
    dtypes = {name: checkpoint.read(name).dtype.name for name in checkpoint.shapes}
    assert dtypes == {"float16": "float32", "float64": "float32", "int8": "int8", "int64": "int64", "bool": "bool"}


@pytest.mark.parametrize("scale_shape", [(20,), (20, 1)])
def test_scaled_int8(tmp_path, scale_shape):
    values = RANDOM.integers(-127, 128, (20, 6), np.int8)
    scales = RANDOM.random(scale_shape).astype(np.float16)
    expected = values.astype(np.float32) * scales.reshape(20, 1).astype(np.float32)
    checkpoint = make(tmp_path / "a", {"w": values, "w_scale": scales})
    assert checkpoint.shapes == {"w": (20, 6)}
    np.testing.assert_array_equal(checkpoint.read("w"), expected, strict=True)
    np.testing.assert_array_equal(checkpoint.read("w", slice(3, 9)), expected[3:9])
    assert checkpoint.fingerprint() == make(tmp_path / "b", {"w": expected}).fingerprint()


def test_other_quantisation_is_refused_by_name(tmp_path):
    assert "hqq" in refusal(lambda: make(tmp_path, config={"quantization_config": {"quant_method": "hqq"}}))
    assert "fp8" in refusal(lambda: make(tmp_path, {"w": np.ones(4, ml_dtypes.float8_e4m3fn)}).shapes)
    grouped = {"w": np.ones((4, 8), np.int8), "w_scale": np.ones((4, 2), np.float32)}
    assert "int8" in refusal(lambda: make(tmp_path, grouped).shapes)


def test_missing_parts(tmp_path):
    assert "no config.json" in refusal(lambda: Checkpoint.open(tmp_path))
    assert "no weights" in refusal(lambda: make(tmp_path, file=None).shapes)
    checkpoint = make(tmp_path, file=INDEX)
    shard = tmp_path / "model-2-of-3.safetensors"
    shard.write_bytes(shard.read_bytes()[:-2])
    assert shard.name in refusal(lambda: checkpoint.shapes)
    shard.unlink()
    assert shard.name in refusal(lambda: checkpoint.shapes)
    assert shard.name in refusal(checkpoint.stamp)


@pytest.mark.parametrize("target", ["../outside.safetensors", "{root}/outside.safetensors", "..\\outside.safetensors"])
def test_index_cannot_leave_the_folder(tmp_path, target):
    save_file(WEIGHTS, tmp_path / "outside.safetensors")
    checkpoint = make(tmp_path / "model", file=INDEX)
    (checkpoint.folder / INDEX).write_text(json.dumps({"weight_map": {"up.weight": target.format(root=tmp_path)}}))
    assert "outside its folder" in refusal(lambda: checkpoint.shapes)


def test_stamp_sees_an_edit_that_keeps_size_and_mtime(tmp_path):
    checkpoint, path = make(tmp_path), tmp_path / "model.safetensors"
    before, stat = checkpoint.stamp(), path.stat()
    assert Checkpoint.open(tmp_path).stamp() == before
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # the file system's clock is coarse
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert checkpoint.stamp() != before


def test_fingerprint_follows_the_weights_alone(tmp_path):
    expected = make(tmp_path / "a").fingerprint()
    assert len(expected) == 16
    assert Checkpoint.open(shutil.copytree(tmp_path / "a", tmp_path / "copy")).fingerprint() == expected
    widened = {name: tensor.astype(np.float32) for name, tensor in WEIGHTS.items()}
    assert make(tmp_path / "b", {**widened, "lm_head.weight": widened["embed.weight"]}, INDEX).fingerprint() == expected
    assert make(tmp_path / "c", {**widened, "up.weight": widened["up.weight"] * 2}).fingerprint() != expected


def test_fingerprint_rounds_as_bfloat16_does(tmp_path):
    values = np.array([*RANDOM.normal(size=60), 1 + 2**-8, 1 + 3 * 2**-8, -np.inf, 0], np.float32)
    rounded = make(tmp_path / "a", {"w": values.astype(ml_dtypes.bfloat16), "s": np.array(2, ml_dtypes.bfloat16)})
    assert make(tmp_path / "b", {"w": values, "s": np.array(2.0)}).fingerprint() == rounded.fingerprint()
    np.testing.assert_array_equal(rounded.read("s"), np.array(2, np.float32), strict=True)


def test_bfloat16_needs_no_slow_import(tmp_path):
    make(tmp_path)
    script = (
        "import sys; from gorgon.checkpoints.checkpoint import Checkpoint; c = Checkpoint.open(sys.argv[1]);"
        "c.stamp(), c.fingerprint(), c.read('up.weight'); assert 'ml_dtypes' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)


def test_tokenizer_fingerprint(tmp_path):
    checkpoint = make(tmp_path)

    def fingerprint(vocab, added=()):
        (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocab}, "added_tokens": added}))
        return checkpoint.tokenizer_fingerprint()

    expected = fingerprint({"a": 0, "b": 1})
    assert fingerprint({"b": 1}, [{"content": "a", "id": 0}]) == fingerprint([["a", -1.0], ["b", -2.0]]) == expected
    assert fingerprint({"a": 1, "b": 0}) != expected != fingerprint({"a": 0, "b": 1}, [{"content": "c", "id": 2}])
    assert "tokenizer.json" in refusal(lambda: fingerprint(None))


@pytest.mark.parametrize(("file", "zipped"), [("medusa_lm_head.pt", True), ("pytorch_model.bin", False)])
def test_torch_files(tmp_path, file, zipped):
    torch = pytest.importorskip("torch")
    checkpoint = make(tmp_path / "a", file=None)
    state = {name: torch.from_numpy(tensor.astype(np.float32)).bfloat16() for name, tensor in WEIGHTS.items()}
    state["up.weight"] = state["up.weight"].T.contiguous().T
    torch.save(state, checkpoint.folder / file, _use_new_zipfile_serialization=zipped)
    assert_holds_weights(checkpoint)
    assert checkpoint.fingerprint() == make(tmp_path / "b").fingerprint()


def test_pickled_code_is_not_run(tmp_path):
    torch = pytest.importorskip("torch")

    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"w": MakesFolder()}, tmp_path / "pytorch_model.bin")
    assert "pytorch_model.bin" in refusal(lambda: make(tmp_path, file=None).shapes)
    assert not (tmp_path / "ran").exists()


def test_torch_absent(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "medusa_lm_head.pt").write_bytes(b"PK")
    assert "pip install torch" in refusal(lambda: make(tmp_path, file=None).shapes)
