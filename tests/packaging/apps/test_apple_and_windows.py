"""Packages that only another system's SDK can finish. LLVM's tools read and link what is written for them."""

import os
import plistlib
import re
import shutil
from pathlib import Path

import pytest

from gorgon import GorgonError
from gorgon.compiler.backends.cpu.platforms import PLATFORMS
from gorgon.formats.manifest import Manifest
from gorgon.packaging.apps.platforms.desktop import universal_objects
from tests.packaging.apps.objects import check_objects, symbols
from tests.packaging.apps.projects import keep_one_variant, output_of, tool

ARM, INTEL = "mach-o arm64", "mach-o 64-bit x86-64"
POOL = "void gorgon_pool_expect(void) {}\nvoid gorgon_pool_mark(void) {}\nvoid *__TVMBackendParallelLaunch;\n"
TARGETS = {None: ("ios", ""), "simulator": ("ios-simulator", "-simulator"), "maccatalyst": ("mac-catalyst", "-macabi")}


def link_for_apple(table, includes, code, architecture, system, triple, folder):
    """Links the symbol table to the models' code, and returns the entry points that the result holds."""
    linker = shutil.which("ld64.lld", path=Path(tool("ld.lld")).resolve().parent) or tool("ld64.lld")
    (folder / "pool.c").write_text(POOL)
    compile = (tool("clang"), "-c", "-ffreestanding", "-Wall", "-Werror", f"--target={architecture}-apple-{triple}")
    output_of(*compile, f"-I{includes}", table, "-o", folder / "table.o")
    output_of(*compile, folder / "pool.c", "-o", folder / "pool.o")
    flags = ("-dylib", "-arch", architecture, "-platform_version", system, "15.0", "15.0", "-fatal_warnings")
    objects = folder / "table.o", folder / "pool.o", *code
    output_of(linker, *flags, "-undefined", "dynamic_lookup", *objects, "-o", folder / "linked")
    wanted = symbols(folder / "table.o", "--undefined-only")
    assert wanted and wanted <= symbols(folder / "linked", "--defined-only")
    return wanted


def entry_points(bundles):
    manifests = [Manifest.read(path) for path in bundles.iterdir() if path.is_dir()]
    return {
        each.symbol(variant.isa, entry) for each in manifests for variant in each.variants for entry in each.entries
    }


def check_framework(package, bundles, folder):
    framework, sources = package / "GorgonModels.xcframework", package / "Sources" / "CGorgon" / "core"
    libraries, linked = plistlib.loads((framework / "Info.plist").read_bytes())["AvailableLibraries"], set()
    for library in libraries:
        archive = framework / library["LibraryIdentifier"] / library["LibraryPath"]
        system, suffix = TARGETS[library.get("SupportedPlatformVariant")]
        for architecture in library["SupportedArchitectures"]:
            table = sources / "model_table.c"
            linked |= link_for_apple(table, sources, [archive], architecture, system, f"ios15.0{suffix}", folder)
    assert linked == entry_points(bundles)
    return [library["LibraryIdentifier"] for library in libraries]


@pytest.mark.parametrize("variants", [1, pytest.param(None, id="all", marks=pytest.mark.slow)])
def test_the_iphone_package_links_for_the_device_and_both_simulators(project, tmp_path, monkeypatch, variants):
    if variants == 1:
        keep_one_variant(monkeypatch)
    assert "not compiled yet" in project.package("iphone").remaining[1]
    package = project.dist / "lib" / "Gorgon"
    formats = {"ios-arm64": ARM, "ios-simulator-arm64": ARM, "ios-simulator-x86_64": INTEL}
    check_objects(package / "models", formats, variants)
    slices = check_framework(package, project.dist / "bundle", tmp_path)
    assert slices == ["ios-arm64", "ios-arm64_x86_64-simulator"]

    # SwiftPM compiles every source file under the target, and the Swift code may use only what the header declares.
    sources = package / "Sources" / "CGorgon"
    assert not any(re.search(r"\bint main\(", path.read_text()) for path in sources.rglob("*.c"))
    swift = "".join(path.read_text() for path in package.glob("Sources/Gorgon/*.swift"))
    used = set(re.findall(r"\b(?:gorgon|GORGON)_\w+", swift))
    assert "gorgon_chat" in used and used <= set(re.findall(r"\w+", (sources / "include" / "gorgon.h").read_text()))


def test_xcode_builds_the_swift_package_where_it_is_installed(project, tmp_path, monkeypatch):
    keep_one_variant(monkeypatch)
    xcodebuild, log = tmp_path / "bin" / "xcodebuild", tmp_path / "log"
    xcodebuild.parent.mkdir()
    xcodebuild.write_text(
        f'#!/bin/sh\n[ "$1" = -version ] && exit\n[ -f Package.swift ] && echo "$@" >> "{log}"\n'
        '[ -z "$FAIL" ] || { echo "note: busy"; echo "Session.swift:3: error: no such module"; exit 65; }\n'
    )
    xcodebuild.chmod(0o755)
    monkeypatch.setenv("PATH", f"{xcodebuild.parent}{os.pathsep}{os.environ['PATH']}")
    assert len(project.package("iphone", use_sdk=True).remaining) == 1
    assert re.findall(r"platform=(.*) -derived", log.read_text()) == ["iOS", "iOS Simulator"]
    monkeypatch.setenv("FAIL", "1")
    with pytest.raises(GorgonError, match=r"xcodebuild could not build the runtime: Session\.swift:3: error: no such"):
        project.package("iphone", use_sdk=True)


@pytest.mark.slow
def test_models_share_a_library_only_if_it_fits_both(project, tmp_path, monkeypatch):
    keep_one_variant(monkeypatch)
    models = project.package("iphone", {}, {"model_id": "twin"}, {"model_id": "other", "quantization": "q4"}).models
    assert models[0].library == models[1].library != models[2].library
    check_framework(project.dist / "lib" / "Gorgon", project.dist / "bundle", tmp_path)


@pytest.mark.slow
def test_the_catalyst_package_links_for_both_architectures(project, tmp_path):
    project.package("macabi")
    package = project.dist / "lib" / "Gorgon"
    check_objects(package / "models", {"maccatalyst-arm64": ARM, "maccatalyst-x86_64": INTEL})
    assert check_framework(package, project.dist / "bundle", tmp_path) == ["ios-arm64_x86_64-maccatalyst"]


@pytest.mark.slow
def test_the_macos_objects_link_for_both_architectures(project, tmp_path):
    assert "On a Mac with Xcode's command line tools" in project.package("macos").remaining[0]
    models = project.dist / "lib" / "gorgon" / "models"
    check_objects(models, {"macos-arm64": ARM, "macos-x86_64": INTEL})
    parts = models / "table.c", models.parent / "runtime" / "core", list(models.glob("universal_*.o"))
    linked = [link_for_apple(*parts, name, "macos", "macos12.0", tmp_path) for name in ("arm64", "x86_64")]
    assert set.union(*linked) == entry_points(project.dist / "bundle")


def test_universal_objects_link_when_one_architecture_has_more_variants(tmp_path):
    variants = {"arm64": ["neon"], "x86_64": ["avx512", "avx2", "portable"]}
    copies = {}
    for architecture, names in variants.items():
        platform = PLATFORMS[f"macos-{architecture}"]
        copies[platform] = [tmp_path / f"{name}.o" for name in names]
        for path in copies[platform]:
            compile = (tool("clang"), "-c", f"--target={platform.triple}", "-xc", "-", "-o", path)
            output_of(*compile, input=f"void {path.stem}(void) {{}}")
    joined = universal_objects(copies, tmp_path)
    for architecture, names in variants.items():
        table = tmp_path / "table.c"
        table.write_text("".join(f"void {name}(void); void *to_{name} = {name};\n" for name in names))
        assert link_for_apple(table, tmp_path, joined, architecture, "macos", "macos12.0", tmp_path) == set(names)


@pytest.mark.slow
def test_the_windows_objects_are_coff(project):
    assert "On Windows with Visual Studio" in project.package("windows").remaining[0]
    check_objects(project.dist / "lib" / "gorgon" / "models", {"windows-x86_64": "coff-x86-64"})
