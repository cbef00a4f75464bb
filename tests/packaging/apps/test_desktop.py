"""Packages for this machine and for ARM Linux, run as an app's user would run them."""

import importlib.metadata
import json
import shutil
import sys
import sysconfig
import venv
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from gorgon import Engine, GorgonError
from gorgon.cache import Cache
from gorgon.compiler.backends.cpu.platforms import HOST
from gorgon.formats.learned import LEARNED_FILE
from gorgon.formats.manifest import Manifest
from gorgon.packaging.apps.cmake import CMake
from gorgon.packaging.bundle import complete_bundle, write_bundle
from gorgon.packaging.jit import build as jit
from tests.packaging.apps.projects import CHAT, QUESTION, Project, chat_tokens, keep_one_variant, output_of, tool
from tests.support.families.cases_siglip import IDEFICS3
from tests.support.folders import snapshot

ARM_CPUS = {"cortex-a53": "neon", "cortex-a76": "dotprod", "max": "i8mm"}
APP = """
#include <gorgon.h>
#include <stdio.h>
int main(int count, char **arguments) {
    gorgon_model *model;
    gorgon_model_info info = {sizeof info};
    gorgon_model_options options = {.size = sizeof options, .speculation = GORGON_SPECULATION_OFF};
    if (gorgon_open(arguments[1], &options, &model) || gorgon_get_model_info(model, &info)) return 1;
    return printf("%s %s", info.name, info.isa) < 0;
}
"""


def test_a_moved_package_gives_the_engines_tokens_in_an_empty_environment(host_dist, host_engine):
    expected = host_engine.generate(CHAT, max_tokens=24).token_ids
    assert len(set(expected)) > 5
    for bundle in ("bundle/small", "upload/hosted"):
        assert chat_tokens(host_dist / "bin" / "gorgon-chat", host_dist / bundle) == expected


@pytest.mark.slow
def test_a_vision_model_chats_in_an_app_that_does_not_carry_its_tower(saved, tmp_path, monkeypatch):
    keep_one_variant(monkeypatch)
    project = Project(tmp_path, saved(IDEFICS3)[1])
    project.package("host", {"quantization": "f32"})
    bundle = project.dist / "bundle" / "small"
    with Engine(bundle, speculation="off", threads=1) as engine:
        expected = engine.generate(CHAT, max_tokens=24).token_ids
    assert not (bundle / "vision.safetensors").exists()
    assert chat_tokens(project.dist / "bin" / "gorgon-chat", bundle) == expected


def test_the_layout_is_mlcs_and_the_runtime_is_small(host_dist):
    bundled, hosted = json.loads((host_dist / "bundle" / "mlc-app-config.json").read_text())["model_list"]
    assert bundled.keys() == {"model_id", "model_lib", "model_path", "estimated_vram_bytes"}
    assert (bundled["model_path"], hosted["model_url"]) == ("small", "https://huggingface.co/org/hosted")
    assert "model_path" not in hosted and not (host_dist / "bundle" / "hosted").exists()
    assert [variant.isa for variant in Manifest.read(host_dist / "bundle" / "small").variants] == list(HOST.isas)
    assert (host_dist / "lib" / "libgorgon.so").stat().st_size < 2_000_000
    checked = output_of(tool("sha256sum"), "--check", "SHA256SUMS", cwd=host_dist / "upload" / "hosted")
    assert checked.count(": OK") == len(list((host_dist / "upload" / "hosted").iterdir())) - 1


def test_the_estimated_memory_is_what_the_full_context_needs(host_dist):
    [entry, _] = json.loads((host_dist / "bundle" / "mlc-app-config.json").read_text())["model_list"]
    bundle, options = host_dist / "bundle" / "small", {"speculation": "off", "threads": 1}
    with Engine(bundle, max_memory=entry["estimated_vram_bytes"], **options) as engine:
        assert engine.context_window_size == 512
    with Engine(bundle, max_memory=entry["estimated_vram_bytes"] - 1, **options) as engine:
        assert engine.context_window_size < 512


def test_an_app_links_either_library_through_the_cmake_package(host_dist, host_engine, tmp_path):
    (tmp_path / "app.c").write_text(APP)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(app C)\nfind_package(gorgon REQUIRED)\n"
        "foreach(kind gorgon static)\nadd_executable(app_${kind} app.c)\n"
        "target_link_libraries(app_${kind} gorgon::${kind})\nendforeach()\n"
    )
    output_of(tool("cmake"), "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={host_dist}")
    output_of("cmake", "--build", tmp_path / "build")
    for name in ("app_gorgon", "app_static"):
        assert output_of(tmp_path / "build" / name, host_dist / "bundle" / "small").startswith("small ")


def lend(requirement, folder):
    """Links an installed distribution and its own requirements into another environment, with no network."""
    if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
        distribution = importlib.metadata.distribution(requirement.name)
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (folder / top).exists():
                (folder / top).symlink_to(distribution.locate_file(top))
        for text in distribution.requires or ():
            lend(Requirement(text), folder)


def test_the_runtime_wheel_runs_a_bundle_without_tvm_torch_or_transformers(host_dist, host_engine, tmp_path):
    [path] = (host_dist / "python").glob("*.whl")
    venv.create(tmp_path / "fresh", symlinks=True)
    python, site = tmp_path / "fresh/bin/python", sysconfig.get_path("purelib", vars={"base": tmp_path / "fresh"})
    clean = {"HOME": str(tmp_path)}
    install = ("install", "--no-index", "--no-deps", "--no-compile", path)
    output_of(sys.executable, "-m", "pip", "--python", python, *install, env=clean, cwd=tmp_path)
    [installed] = importlib.metadata.distributions(path=[site])
    for text in installed.requires:
        lend(Requirement(text), Path(site))
    script = f"""
import asyncio, importlib.util, sys
from gorgon import AsyncEngine, Engine, GorgonError
assert not any(map(importlib.util.find_spec, ["tvm", "tvm_ffi", "torch", "transformers", "fastapi"]))
with Engine(sys.argv[1], threads=1) as engine:
    print(engine.generate({CHAT!a}, max_tokens=24).token_ids)
    answer = engine.chat.completions.create(messages={CHAT!a}, max_tokens=1, response_format={{"type": "json_object"}})
    print(answer.choices[0].message.content)
try:
    Engine("org/model")
except GorgonError as error:
    print(error)
"""
    tokens, structured, refusal = output_of(
        python, "-I", "-c", script, host_dist / "bundle/small", env=clean
    ).splitlines()
    assert (json.loads(tokens), structured) == (host_engine.generate(CHAT, max_tokens=24).token_ids, "{")
    assert "this installation has no compiler" in refusal


def test_a_second_run_comes_from_the_cache_and_replaces_only_its_own_files(host_dist, project, monkeypatch):
    monkeypatch.setattr(jit, "compile_library", lambda *arguments: pytest.fail("compiled again"))
    monkeypatch.setattr(CMake, "install", lambda *arguments: pytest.fail("built again"))
    shutil.copytree(host_dist, project.dist)
    for by_product in ("bundle/.DS_Store", "bin/gorgon-chat.exe", "lib/gorgon4j/build/outputs/gorgon4j.aar"):
        (project.dist / by_product).parent.mkdir(parents=True, exist_ok=True)
        (project.dist / by_product).touch()
    (project.dist / "upload" / "hosted" / "README.md").write_text("A model card.")
    with pytest.raises(GorgonError, match=r"holds upload/hosted/README\.md"):
        project.package("host")
    (project.dist / "upload" / "hosted" / "README.md").unlink()
    project.package("host")
    assert not (project.dist / "upload").exists()
    assert snapshot(project.dist / "bundle" / "small") == snapshot(host_dist / "bundle" / "small")

    before = snapshot(project.folder)
    with pytest.raises(pytest.fail.Exception, match="compiled again"):
        project.package("host", {"quantization": "f16"})
    assert {**snapshot(project.folder), project.config.name: b""} == {**before, project.config.name: b""}


def test_the_command_reports_each_model_and_what_remains(host_dist, project):
    project.configure("host", {"bundle_weight": False})
    report = output_of(sys.executable, "-m", "gorgon", "package", cwd=project.folder).splitlines()
    size = sum(path.stat().st_size for path in (project.dist / "upload" / "small").iterdir())
    assert report[1].startswith(f"  small: q8, {size / 1e6:.1f} MB on disk, ") and "context of 512 tokens" in report[1]
    assert report[-1].endswith("dist/upload/small, give their address as model_url, and rerun")


def test_a_library_built_earlier_is_used_if_it_matches(host_dist, project, monkeypatch):
    monkeypatch.setattr(jit.ModelBuild, "library", lambda *arguments: pytest.fail("compiled"))
    earlier = shutil.copytree(host_dist / "bundle" / "small", project.folder / "earlier")

    def package(device="host", **entry):
        libraries = {"mine": "earlier/model.so"}
        return project.package(device, {"model_lib": "mine", **entry}, model_lib_path_for_prepare_libs=libraries)

    assert package().models[0].app_config()["model_lib"] == "mine"
    assert snapshot(project.dist / "bundle" / "small") == snapshot(earlier)
    for settings, cause in [
        ({"quantization": "q4"}, "the quantization q8"),
        ({"overrides": {"context_window_size": 100}}, "a context of 512"),
        ({"draft": "modèles/petit modèle"}, "another drafter"),
        ({"device": "windows"}, "the platform host"),
    ]:
        with pytest.raises(GorgonError, match=f"earlier was built for {cause}"):
            package(**settings)
    (earlier / "model.so").write_bytes(b"damaged")
    with pytest.raises(GorgonError, match=r"model\.so is missing or damaged"):
        package()


def test_a_compiled_bundle_runs_in_gorgon_chat_or_says_why_not(host_dist, host_engine, project, caplog, monkeypatch):
    plan = jit.ModelBuild.make(project.checkpoint)
    library = replace(plan, request=replace(plan.request, target=HOST.target)).library(Cache())

    def compile_library(request, folder, report, dump_folder):  # saves compiling the same model again
        for name in ("model.so", "manifest.json"):
            shutil.copy(library / name, folder)

    monkeypatch.setattr("gorgon.packaging.bundle.compile_library", compile_library)
    write_bundle(plan, project.folder / "compiled")
    expected = host_engine.generate(CHAT, max_tokens=24).token_ids
    assert chat_tokens(host_dist / "bin" / "gorgon-chat", project.folder / "compiled") == expected

    fields = json.loads((project.checkpoint / "tokenizer.json").read_text())
    fields["model"] = {"type": "WordLevel", "vocab": fields["model"]["vocab"], "unk_token": "<s>"}
    (project.checkpoint / "tokenizer.json").write_text(json.dumps(fields))
    complete_bundle(str(project.checkpoint), project.folder / "compiled")
    assert "not in the embedded runtime" in caplog.text and "WordLevel" in caplog.text
    with Engine(project.folder / "compiled", speculation="off", threads=1) as engine:
        assert engine.generate([5, 6], max_tokens=8).token_ids == host_engine.generate([5, 6], max_tokens=8).token_ids


def check_under_qemu(dist, engine, chat, count, tolerance):
    """Each token that ARM chooses is the best on x86 too, or within `tolerance` of the best in its logit."""
    qemu = tool("qemu-aarch64")
    sysroot = Path(output_of(tool("aarch64-linux-gnu-gcc"), "-print-file-name=libc.so.6").strip()).resolve().parents[1]
    prompt = engine.tokenizer.encode_chat(chat)
    (dist.parent / "app.c").write_text(APP)
    libraries = f"-I{dist / 'include'}", dist / "lib" / "libgorgon.a", "-lm"
    output_of("aarch64-linux-gnu-gcc", dist.parent / "app.c", *libraries, "-o", dist.parent / "app")
    for cpu, isa in ARM_CPUS.items():
        emulator, bundle = (qemu, "-cpu", cpu, "-L", sysroot), dist / "bundle" / "small"
        assert output_of(*emulator, dist.parent / "app", bundle) == f"small {isa}"
        command = (*emulator, dist / "bin" / "gorgon-chat", bundle)
        tokens = chat_tokens(*command, question=chat[0]["content"], count=count, timeout=3000)
        assert len(tokens) == count
        logits = engine.logits(prompt + tokens)[len(prompt) - 1 : -1, : engine.tokenizer.size]
        assert (logits.max(axis=1) - logits[range(count), tokens]).max() <= tolerance, cpu


def test_the_aarch64_package_agrees_with_this_machine_on_every_cpu(project, host_engine):
    tool("aarch64-linux-gnu-gcc")
    # Its small limits also show that the overrides reach the library, and change no answer.
    overrides = {"context_window_size": 200, "prefill_chunk_size": 64, "max_batch_size": 2}
    [model] = project.package("linux-aarch64", {"overrides": overrides}).models
    limits = model.manifest.limits
    assert (limits.context, limits.rows, limits.sequences) == (200, 64, 2)
    chat = [{"role": "user", "content": QUESTION * 5}]
    check_under_qemu(project.move_away(), host_engine, chat, count=24, tolerance=0.05)


@pytest.mark.slow
def test_smollm2_on_aarch64_agrees_with_this_machine(project, real_model):
    project.package("linux-aarch64", {"model": real_model, "speculation": "off"})
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    with Engine(real_model, speculation="off") as engine:
        check_under_qemu(project.move_away(), engine, chat, count=16, tolerance=0.3)


def test_a_package_ships_its_learned_drafter_warmed(project, monkeypatch):
    keep_one_variant(monkeypatch)
    monkeypatch.setenv("GORGON_WARM_SECONDS", "1e-9")
    project.package("host")
    bundle = project.dist / "bundle" / "small"
    assert LEARNED_FILE in (bundle / "SHA256SUMS").read_text()
    with Engine(bundle) as engine:
        assert engine.internals.library.state.learned.any()
        expected = engine.generate(CHAT, max_tokens=24).token_ids
    assert chat_tokens(project.dist / "bin" / "gorgon-chat", bundle) == expected
