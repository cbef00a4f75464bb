"""The Android module. A stand-in NDK links it with Linux compilers, so that the desktop JVM can load it."""

import base64
import json
import re
from pathlib import Path

import pytest

from gorgon import Engine, GorgonError
from gorgon.packaging.apps.platforms.android import find_ndk
from gorgon.packaging.jit import build as jit
from gorgon.support import host
from tests.packaging.apps.objects import check_objects
from tests.packaging.apps.projects import CHAT, Project, keep_one_variant, output_of, tool
from tests.support.folders import snapshot

ABIS = {"aarch64": "arm64-v8a", "x86_64": "x86_64"}
TOOLCHAIN = """
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ANDROID_ABI)
string(REPLACE arm64-v8a aarch64 CMAKE_SYSTEM_PROCESSOR ${{ANDROID_ABI}})
set(CMAKE_C_COMPILER ${{CMAKE_SYSTEM_PROCESSOR}}-linux-gnu-gcc)
set(CMAKE_C_FLAGS_RELEASE -O0 CACHE STRING "")  # builds in a third of the time
include_directories("{jdk}/include" "{jdk}/include/linux")
"""
FORMATS = {"android-arm64": "elf64-littleaarch64", "android-x86_64": "elf64-x86-64"}
MODULE = Path("lib", "gorgon4j", "src", "main")


def add_ndk(sdk, version, toolchain=""):
    (sdk / "ndk" / version / "build" / "cmake").mkdir(parents=True)
    (sdk / "ndk" / version / "build" / "cmake" / "android.toolchain.cmake").write_text(toolchain)
    return sdk / "ndk" / version


@pytest.fixture(scope="module")
def dist(small_folder, tmp_path_factory):
    for architecture in ABIS:
        tool(f"{architecture}-linux-gnu-gcc")
    root = tmp_path_factory.mktemp("android")
    ndk = add_ndk(root, "27.0.1", TOOLCHAIN.format(jdk=Path(tool("javac")).resolve().parents[1]))
    project = Project(root, small_folder)
    with pytest.MonkeyPatch.context() as patch:
        keep_one_variant(patch)
        patch.setenv("ANDROID_NDK", str(ndk))
        [step] = project.package("android", use_sdk=True).remaining
    assert "settings.gradle" in step
    return project.move_away()


@pytest.fixture(scope="module")
def seen(dist, host_engine, tmp_path_factory):
    """What Check.java printed."""
    folder = tmp_path_factory.mktemp("jvm")
    sources = [*(dist / MODULE / "java").rglob("*.java"), Path(__file__).with_name("Check.java")]
    utf8 = {"LC_ALL": "C.UTF-8"}
    output_of(tool("javac"), "--release", 8, "-Xlint:all,-options", "-Werror", "-d", folder, *sources, env=utf8)
    (folder / "request.json").write_text(json.dumps({"messages": CHAT, "max_tokens": 24, "temperature": 0}))
    libraries = dist / MODULE / "jniLibs" / ABIS[host.architecture()]
    arguments = dist / "bundle" / "small", folder, host_engine.tokenizer.decode([70] * 3)
    java = (tool("java"), "-Xcheck:jni", "-XX:TieredStopAtLevel=1", f"-Djava.library.path={libraries}", "-cp", folder)
    lines = output_of(*java, "Check", *arguments, env=utf8).splitlines()
    assert not [line for line in lines if "WARNING" in line]
    return {name: base64.b64decode(value).decode() for name, _, value in (line.partition(" ") for line in lines)}


def test_java_streams_the_engines_answer(seen, host_engine):
    expected = host_engine.generate(CHAT, max_tokens=24)
    assert json.loads(seen["chat.tokens"]) == expected.token_ids
    assert seen["chat.text"] == seen["streamed"] == expected.text and int(seen["pieces"]) > 3
    assert (seen["chat.finish"], seen["model"]) == ("LENGTH", "small q8 400")
    assert json.loads(seen["response"])["choices"][0]["message"]["content"] == expected.text
    assert len(json.loads(seen["long.tokens"])) == 400 - len(host_engine.tokenizer.encode_chat(CHAT))


def test_every_option_crosses_jni(seen, host_engine):
    sampling = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "min_p": 0.01, "seed": 7, "logit_bias": {70: 3, 9: -2}}
    penalties = {"repetition_penalty": 1.2, "presence_penalty": 0.3, "frequency_penalty": 0.6}
    expected = host_engine.generate("🦄 raw", max_tokens=24, **sampling, **penalties)
    assert json.loads(seen["sampled.tokens"]) == expected.token_ids
    assert (seen["stopped.tokens"], seen["stopped.text"], seen["stopped.finish"]) == ("[70, 70, 70]", "", "STOP")


@pytest.mark.parametrize("way", ["cancelled", "interrupted", "closedDuring"])
def test_java_cancels_and_the_session_goes_on(seen, way):
    tokens = json.loads(seen[f"{way}.tokens"])
    assert seen[f"{way}.finish"] == "CANCELLED" and 0 < len(tokens) < 20
    assert tokens == json.loads(seen["chat.tokens"])[: len(tokens)]
    assert seen["afterwards.tokens"] == seen["chat.tokens"]


def test_an_interrupt_ends_a_call_that_does_not_call_back(seen):
    assert (seen["interruptedBefore.tokens"], seen["interruptedBefore.finish"]) == ("[]", "CANCELLED")
    assert seen["interruptedRequest"] == "false 0 true"


def test_failures_are_exceptions_with_a_cause(seen):
    assert re.match(r"BUNDLE .*missing", seen["noBundle"])
    assert re.match(r"ARGUMENT .*temperature", seen["badOption"])
    assert seen["tooLong"].startswith("CONTEXT ") and seen["busy"].startswith("BUSY ")
    assert seen["thrown"] == "java.lang.ArithmeticException: from the listener"
    assert "IllegalStateException" in seen["closedModel"] and "IllegalStateException" in seen["closedSession"]


def test_installing_a_bundle_checks_it_and_copies_only_what_is_missing(seen):
    assert "weights.safetensors differs" in seen["badDownload"]
    assert seen["resumed"] == "[SHA256SUMS, weights.safetensors, manifest.json]"
    assert seen["installedAgain"] == "[SHA256SUMS]"


@pytest.mark.parametrize("abi", ABIS.values())
def test_the_library_suits_16_kb_pages_and_exports_only_jni(dist, abi):
    library = dist / MODULE / "jniLibs" / abi / "libgorgon_jni.so"
    segments = output_of(tool("llvm-readelf"), "--segments", library).splitlines()
    assert {line.split()[-1] for line in segments if line.split()[:1] == ["LOAD"]} == {"0x4000"}
    exported = output_of(tool("llvm-nm"), "--dynamic", "--defined-only", "--format=just-symbols", library).split()
    assert exported and all(name.startswith("Java_ai_gorgon_Native_") for name in exported)


def test_the_objects_have_androids_formats(dist):
    check_objects(dist / MODULE / "cpp" / "models", FORMATS, variants=1)


@pytest.mark.slow
def test_every_variants_object_has_androids_format(project):
    project.package("android")
    check_objects(project.dist / MODULE / "cpp" / "models", FORMATS)


def test_python_refuses_a_bundle_whose_code_is_in_the_app(dist):
    with pytest.raises(GorgonError, match="was packaged for android"):
        Engine(dist / "bundle" / "small")


def test_without_an_ndk_the_step_that_remains_is_named_and_earlier_objects_serve(dist, project, monkeypatch):
    monkeypatch.setattr(jit.ModelBuild, "library", lambda *arguments: pytest.fail("compiled"))
    [earlier] = (path for path in (dist / MODULE / "cpp" / "models").iterdir() if path.is_dir())
    result = project.package("android", {"model_lib": "a"}, model_lib_path_for_prepare_libs={"a": str(earlier)})
    assert "libgorgon_jni.so is not linked yet" in result.remaining[1]
    assert not (project.dist / MODULE / "jniLibs").exists()
    assert snapshot(project.dist / MODULE / "cpp") == snapshot(dist / MODULE / "cpp")


def test_the_newest_ndk_of_the_sdk_is_found(tmp_path, monkeypatch):
    for name in ("ANDROID_NDK", "ANDROID_NDK_HOME", "ANDROID_NDK_ROOT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ANDROID_HOME", str(tmp_path))
    ndks = [add_ndk(tmp_path, version) for version in ("27.9.1", "27.10.1", "9.0.0")]
    assert find_ndk() == ndks[1]
