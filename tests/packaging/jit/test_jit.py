"""First loads, cached loads and bundles."""

import dataclasses
import hashlib
import json
import shutil
import subprocess
import sys

import grimp
import numpy as np
import pytest

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.checkpoints.drafters import DrafterShape
from gorgon.compiler import request as request_module
from gorgon.compiler.request import LibraryRequest
from gorgon.formats.backends import Target
from gorgon.formats.manifest import DrafterInfo, Manifest
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit import build as jit
from gorgon.packaging.jit.build import ModelBuild
from gorgon.support.sources import source_digest
from tests.support import tiny

PROMPT = tiny.prompt(10)


def logits(model, **options):
    with Engine(model, **{"quantization": "f32", "speculation": "off", **options}) as engine:
        return engine.logits(PROMPT)


def test_the_key_covers_what_a_library_depends_on(monkeypatch):
    base = LibraryRequest({"hidden_size": 8}, "q8", Target("cpu", ("avx2",), "linux-x86_64"))
    changes = [{"config": {"hidden_size": 9}}, {"quantization": "q4"}, {"max_rows": 128}]
    changes += [{"target": Target("cpu", ("portable",), "linux-x86_64")}, {"skipped_passes": ("FuseAddNorm",)}]
    changes += [{"drafter": DrafterShape("medusa", size)} for size in (32, 64)]
    keys = [dataclasses.replace(base, **change).cache_key() for change in [{}, *changes]]
    assert dataclasses.replace(base, config={"hidden_size": 8, "_name_or_path": "x"}).cache_key() == keys[0]
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.0")
    keys.append(base.cache_key())
    monkeypatch.setattr(request_module, "source_digest", lambda *_: "edited")
    keys.append(base.cache_key())
    assert len(set(map(json.dumps, keys))) == len(keys)


def test_a_key_whose_sources_have_moved_is_an_error():
    with pytest.raises(RuntimeError, match="holds no source"):
        source_digest("formats", "moved")


@pytest.mark.parametrize(
    ("module", "packages"),
    [
        ("gorgon.compiler.build", request_module.SOURCE_PACKAGES),
        ("gorgon.checkpoints.convert", jit.CONVERTER_PACKAGES),
    ],
)
def test_a_key_covers_all_the_code_that_its_builder_imports(module, packages):
    shape_nothing = {"gorgon.errors", "gorgon.home"}
    imported = grimp.build_graph("gorgon", cache_dir=None).find_upstream_modules(module) - shape_nothing
    assert imported
    assert {name.split(".")[1] for name in imported} <= set(packages)


def test_edited_weights_are_converted_again_for_the_same_library(plain, tmp_path, caplog):
    tiny.save(tiny.make_model(1), tmp_path)
    logits(tmp_path)
    caplog.clear()
    model = tiny.make_model(2)
    tiny.save(model, tmp_path)
    np.testing.assert_allclose(logits(tmp_path), tiny.reference_logits(model, PROMPT), atol=1e-3)
    assert [message.split()[0] for message in caplog.messages if message.endswith("...")] == ["Converting"]


def test_two_first_loads_then_damage_then_a_cached_load(tiny_folder, plain, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path))
    script = (
        f"import gorgon, sys; engine = gorgon.Engine({str(tiny_folder)!r}, 'f32', 'off')\n"
        f"print(engine.generate({PROMPT}, max_tokens=5).token_ids)\n"
        "assert not {'tvm', 'tvm_ffi', 'torch', 'transformers'} & sys.modules.keys()"
    )

    def load(processes):
        command = [sys.executable, "-c", script]
        running = [subprocess.Popen(command, stdout=-1, stderr=-1, text=True) for _ in range(processes)]
        outputs = [process.communicate(timeout=300) for process in running]
        assert [process.returncode for process in running] == [0] * processes, outputs
        assert all(json.loads(out) == plain.generate(PROMPT, max_tokens=5).token_ids for out, _ in outputs)
        return "".join(err for _, err in outputs)

    assert load(2).count("Compiling") == 1
    [library] = tmp_path.glob("jit/*/model.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert "Compiling" in load(1)
    monkeypatch.setenv("GORGON_JIT_POLICY", "READONLY")
    monkeypatch.setenv("PATH", "")
    assert load(1) == ""


def test_failed_loads_leave_no_library_and_no_weights(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    cut = shutil.copytree(tiny_folder, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((tiny_folder / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(GorgonError, match=r"model\.safetensors is cut short"):
        Engine(cut)
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(GorgonError, match="no-such-compiler is not on PATH"):
        Engine(tiny_folder)
    assert {entry.kind for entry in Cache().entries()} <= {"text"}


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-cc", "install gcc or clang"), ("cc -nostdinc", r"pthread\.h.*build-essential"), ("'cc", "CC is not")],
)
def test_an_unusable_c_compiler_is_named_before_any_work(tiny_folder, tmp_path, monkeypatch, compiler, cause):
    plan = ModelBuild.make(tiny_folder)
    monkeypatch.setenv("GORGON_HOME", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(GorgonError, match=cause):
        plan.library(Cache())
    monkeypatch.setattr(ModelBuild, "make", lambda *_: pytest.fail("the model was opened"))
    with pytest.raises(GorgonError, match=cause):
        Engine(tiny_folder)


def test_code_in_a_checkpoint_is_never_run(tiny_folder, tmp_path, monkeypatch):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    for name in ("custom.py", "tvm.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-P", "-m", "gorgon", "check", ".", "--tokens", "8"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def bundle(tiny_folder, tmp_path_factory):
    """Made in two stages, from a checkpoint that is then deleted."""
    root = tmp_path_factory.mktemp("bundle")
    source = shutil.copytree(tiny_folder, root / "source", ignore=shutil.ignore_patterns("*.safetensors"))
    write_bundle(ModelBuild.make(source, "f32", weights=False), root / "made", library_only=True)
    with pytest.raises(GorgonError, match="without weights"):
        Engine(root / "made")
    shutil.copy(tiny_folder / "model.safetensors", source)
    script = "import sys; sys.modules['tvm'] = sys.modules['transformers'] = None; import gorgon.__main__"
    subprocess.run([sys.executable, "-c", script, "convert", source, "-o", root / "made"], check=True)
    shutil.rmtree(source)
    return (root / "made").rename(root / "moved bündle")


def test_a_bundle_runs_without_its_source_or_the_jit(bundle, plain, monkeypatch):
    monkeypatch.setenv("GORGON_JIT_POLICY", "OFF")
    with Engine(bundle) as engine:
        assert engine.generate("Hi", max_tokens=20).token_ids == plain.generate("Hi", max_tokens=20).token_ids


def test_a_release_s_measured_costs_are_listed_and_cleared_and_no_load_adds_any(bundle, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path))
    Engine(bundle).close()
    assert Cache().entries() == []
    Cache().obtain("costs", {"attempt": 0}, "tiny (2 threads)", lambda folder: (folder / "costs.json").write_text("{}"))
    assert [(entry.kind, entry.label) for entry in Cache().entries()] == [("costs", "tiny (2 threads)")]
    assert Cache().clear() > 0
    assert Cache().entries() == []


def test_a_bundle_replaced_while_loaded_runs_its_new_code(bundle, tiny_folder, tmp_path):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    with Engine(folder, speculation="off"):
        write_bundle(ModelBuild.make(tiny_folder, "q4"), folder)
        assert np.array_equal(logits(folder, quantization="q4"), logits(tiny_folder, quantization="q4"))


def test_a_manifest_may_gain_keys_under_its_checksum(bundle, tmp_path):
    manifest = dataclasses.replace(Manifest.read(bundle), drafter=DrafterInfo("medusa", ("expand_0",), False), files={})
    manifest.write(tmp_path)
    path = tmp_path / "manifest.json"
    fields = json.loads(path.read_text(), object_hook=lambda known: known and {**known, "later": [0.5, "é"]})
    del fields["checksum"]
    sealed = json.dumps({**fields, "checksum": hashlib.sha256(json.dumps(fields)[:-1].encode()).hexdigest()})
    path.write_text(sealed)
    assert Manifest.read(tmp_path) == manifest
    for key in ("later", "window", "checksum"):
        path.write_text(sealed.replace(f'"{key}"', '"other"', 1))
        with pytest.raises(GorgonError, match="damaged"):
            Manifest.read(tmp_path)


def rewrite_manifest(**fields):
    def damage(folder):
        path = folder / "manifest.json"
        unsealed = {name: value for name, value in json.loads(path.read_text()).items() if name != "checksum"}
        path.write_text(json.dumps({**unsealed, **fields}))

    return damage


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "model.so").write_bytes(b"x"), r"model\.so is missing or damaged"),
        (lambda folder: (folder / "tokenizer.json").unlink(), r"tokenizer\.json is missing"),
        (lambda folder: (folder / "weights.safetensors").write_bytes(b"x"), r"weights\.safetensors is cut short"),
        (rewrite_manifest(abi_version=99), "abi_version 99 and this Gorgon reads 1"),
        (rewrite_manifest(variants=[{"isa": "future", "cpu_features": ["FUTURE"]}]), "this CPU lacks FUTURE"),
        (rewrite_manifest(checksum="0"), r"manifest\.json is damaged \(its checksum"),
        (rewrite_manifest(limits=None), r"manifest\.json is damaged"),
    ],
)
def test_a_damaged_or_foreign_bundle_is_refused(bundle, tmp_path, damage, cause):
    folder = shutil.copytree(bundle, tmp_path / "copy")
    damage(folder)
    with pytest.raises(GorgonError, match=cause):
        Engine(folder)


def test_bundles_refuse_other_settings_other_models_and_foreign_files(bundle, tiny_folder, tmp_path):
    with pytest.raises(GorgonError, match="fixed at f32"):
        Engine(bundle, "q4")
    for model, draft in ((bundle, None), (tiny_folder, bundle)):
        with pytest.raises(GorgonError, match="is a bundle"):
            ModelBuild.make(model, draft=draft)
    with pytest.raises(GorgonError, match="config differs"):
        complete_bundle(str(tiny.save(tiny.make_model(rms_norm_eps=0.1), tmp_path)), bundle)
    with pytest.raises(GorgonError, match="not part of a bundle"):
        write_bundle(ModelBuild.make(tiny_folder), tmp_path)
    assert (tmp_path / "model.safetensors").exists()
