"""mlc-package-config.json, and all that is checked before anything is compiled."""

import json
import shutil
from pathlib import Path

import pytest

from gorgon import GorgonError
from gorgon.packaging.apps.config import PackageConfig
from gorgon.packaging.apps.package import build_package
from gorgon.packaging.jit import build as jit
from tests.support.folders import snapshot

AS_MLC_HAS_IT = """{
    "device": "android",
    "model_list": [
        {
            "model": "HF://mlc-ai/Qwen3-0.6B-q0f16-MLC",
            "model_id": "Qwen3-0.6B-q0f16-MLC",
            "estimated_vram_bytes": 3000000000,
            "overrides": {"prefill_chunk_size": 128, "context_window_size": 2048, "sliding_window_size": -1}
        },
        {
            "model": "https://huggingface.co/mlc-ai/gemma-2-2b-it-q4f16_1-MLC",
            "model_id": "gemma-2",
            "estimated_vram_bytes": 4250586449,
            "model_lib": "text that {looks}, \\"like\\": [JSON",
            "bundle_weight": true
        }
    ]
}
"""


@pytest.fixture(autouse=True)
def nothing_compiles(monkeypatch):
    monkeypatch.setattr(jit.ModelBuild, "library", lambda *arguments: pytest.fail("compiling had begun"))


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    return PackageConfig.read(tmp_path / "config.json")


def refusal(call, *arguments, **options):
    with pytest.raises(GorgonError) as caught:
        call(*arguments, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_mlcs_format_is_read_however_it_was_saved(tmp_path, encoding, newline):
    text = AS_MLC_HAS_IT.replace("\n", newline)
    config = read(tmp_path, text, encoding)
    first, second = config.models
    assert (config.device, first.bundle_weight, second.bundle_weight) == ("android", False, True)
    assert (first.overrides.context_window_size, first.overrides.sliding_window_size) == (2048, None)
    assert config.model_name(second.model) == "HF://mlc-ai/gemma-2-2b-it-q4f16_1-MLC"
    assert "line 15: model_list[1].bundle_weight is 1" in refusal(read, tmp_path, text.replace("true", "1"), encoding)


def test_the_repositorys_own_config_is_valid():
    assert PackageConfig.read(Path(__file__).parents[3] / "mlc-package-config.json").device == "host"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"bundle_weight"',
            '"bundle_wieght"',
            "line 15: model_list[1].bundle_wieght is not a known key; did you mean b",
        ),
        ('"model_list"', '"models_list"', "line 3: models_list is not a known key; did you mean model_list?"),
        ('"prefill_chunk_size"', '"opt"', "line 8: model_list[0].overrides.opt is not a known key; give context_"),
        ("true", '"true"', 'line 15: model_list[1].bundle_weight is "true"; give true or false'),
        ("3000000000", "true", "line 7: model_list[0].estimated_vram_bytes is true; give a whole number"),
        ("3000000000", "0", "estimated_vram_bytes is 0; give a positive number"),
        ("2048", '"2k"', 'line 8: model_list[0].overrides.context_window_size is "2k"; give a whole number'),
        ("2048", "-5", "context_window_size is -5; give a positive number"),
        ('"model_list": [', '"model_list": [7,', "line 3: model_list[0] is 7; give an object"),
        ('"android"', '"webgpu"', 'line 2: device is "webgpu"; give one of host, '),
        ('"device": "android",', "", "line 1: device is missing"),
        ('"model_id": "gemma-2",', "", "line 10: model_list[1].model_id is missing"),
        ("true", 'true, "quantization": "q4f16_1"', 'quantization is "q4f16_1"; give one of auto, f32'),
        ("true", 'true, "model_url": "ftp://x"', 'model_url is "ftp://x"; give an address'),
        ("true", 'true,\n"mode\\u006c": "x"', "line 16: model_list[1].model repeats the key on line 11"),
        (
            '"gemma-2"',
            '"QWEN3-0.6b-q0f16-mlc"',
            "line 12: model_list[1].model_id 'QWEN3-0.6b-q0f16-mlc' repeats model_",
        ),
        ('"sliding_window_size": -1', '"attention_sink_size": 4', "attention_sink_size is 4; attention sinks would"),
        ('"sliding_window_size": -1', '"tensor_parallel_shards": 2', "tensor_parallel_shards is 2; a packaged model"),
        ('"device"', '"format_version": 2, "device"', "line 2: format_version is 2 and this Gorgon reads 1"),
        ('"device"', '"model_lib_path_for_prepare_libs": {"a-b": "x"}, "device"', '["a-b"] is the model_lib of no'),
        ("true", "true,", "not valid JSON"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, old, new, message):
    assert message in refusal(read, tmp_path, AS_MLC_HAS_IT.replace(old, new))


@pytest.mark.parametrize(
    "name",
    ["../x", "a/b", "a\\b", "/tmp/x", "..", ".hidden", 'a"b', "a'b", "", "a\n", "a.", "NUL", "mlc-app-config.json"],
)
def test_an_unsafe_model_id_is_refused_and_nothing_is_written(project, name):
    project.configure("host", {"model_id": name})
    before = snapshot(project.folder.parent)
    assert "line 6: model_list[0].model_id is " in refusal(build_package, project.config, project.dist)
    assert snapshot(project.folder.parent) == before and not project.dist.exists()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (
            {"overrides": {"context_window_size": 513}},
            "[1].overrides.context_window_size is 513, but the model has 512",
        ),
        ({"model": "./no such folder"}, "[1] cannot be packaged: './no such folder' is neither a folder"),
        ({"draft": "modèles/petit modèle", "speculation": "off"}, "[1] cannot be packaged: speculation='off' uses no"),
    ],
)
def test_the_last_model_is_checked_before_the_first_is_compiled(project, entry, message):
    assert message in refusal(project.package, "iphone", {}, {"model_id": "second", **entry})


def test_a_tokenizer_that_the_runtime_cannot_reproduce_is_refused(project):
    path = project.checkpoint / "tokenizer.json"
    fields = json.loads(path.read_text())
    model = {"type": "WordLevel", "vocab": fields["model"]["vocab"], "unk_token": "<s>"}
    path.write_text(json.dumps({**fields, "model": model}))
    assert "WordLevel" in refusal(project.package, "iphone")


@pytest.mark.parametrize("name", ["model.tar", "model.so"])
def test_a_library_of_mlcs_is_refused_with_the_reason(project, name):
    (project.folder / name).write_bytes(b"___tvm_ffi__library_bin")
    message = refusal(project.package, "android", {"model_lib": "old"}, model_lib_path_for_prepare_libs={"old": name})
    assert "model_lib_path_for_prepare_libs.old" in message and "MLC's own libraries need TVM's runtime" in message


@pytest.mark.parametrize(
    ("device", "present", "message"),
    [
        ("host", ["cmake", "make"], "cc is not on PATH"),
        ("host", ["cc", "make"], "cmake is not on PATH"),
        ("host", ["cc", "cmake"], "needs ninja or make"),
        ("linux-aarch64", ["cc", "cmake", "make"], "aarch64-linux-gnu-gcc is not on PATH"),
    ],
)
def test_a_missing_tool_is_named(project, monkeypatch, device, present, message):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name, path=None: name if name in present else None)
    assert message in refusal(project.package, device)


def test_an_ndk_variable_that_points_elsewhere_is_named(project, monkeypatch):
    monkeypatch.setenv("ANDROID_NDK", str(project.folder))
    assert "ANDROID_NDK is " in refusal(project.package, "android", use_sdk=True)


@pytest.mark.parametrize("inside", ["my_app-1.0.tar.gz", "bundle/mlc-app-config.json", "bin/gorgon-chat"])
def test_a_folder_that_is_not_ours_is_left_alone(project, inside):
    (project.dist / inside).parent.mkdir(parents=True, exist_ok=True)
    (project.dist / inside).write_text("precious")
    assert f"holds {inside}, which `gorgon package` did not write" in refusal(project.package, "host")
    assert snapshot(project.dist) == {inside: b"precious"}


def test_the_projects_own_folder_or_a_file_is_no_output(project):
    project.configure("host")
    assert "did not write" in refusal(build_package, project.config, project.folder)
    assert "is a file" in refusal(build_package, project.config, project.config)
