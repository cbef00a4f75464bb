"""Inspects model objects with LLVM's tools."""

from pathlib import Path

from gorgon.formats.manifest import Manifest
from tests.packaging.apps.projects import output_of, tool

MANUAL = (Path(__file__).parents[3] / "docs" / "targets.md").read_text()


def symbols(path, *flags):
    """As C names them."""
    names = output_of(tool("llvm-nm"), "--format=just-symbols", *flags, path).split()
    return {name.removeprefix("_") for name in names} if "mach-o" in describe(path) else set(names)


def describe(path):
    return output_of(tool("llvm-objdump"), "--section-headers", path)


def all_variants(format):
    if "x86-64" not in format:
        return 3
    return 4 if "mach-o" in format else 5  # no Mac has AVX-VNNI


def check_objects(models, formats, variants=None):
    """Each platform has objects of its format, which define its entry points and need only documented symbols."""
    [library] = (path for path in models.iterdir() if path.is_dir())
    assert {path.name for path in library.iterdir()} == formats.keys()
    for platform, format in formats.items():
        manifest = Manifest.read(library / platform)
        assert len(manifest.variants) == len(manifest.files) == (variants or all_variants(format))
        for variant in manifest.variants:
            [path] = (library / platform).glob(f"model_{variant.isa}.o*")
            assert f"file format {format}" in describe(path)
            defined = symbols(path, "--extern-only", "--defined-only")
            entries = {manifest.symbol(variant.isa, entry) for entry in manifest.entries}
            assert {
                name for name in defined if not name.startswith(("__real@", "__xmm@", "__ymm@", "__zmm@"))
            } == entries
            needed = symbols(path, "--undefined-only")
            assert "gorgon_pool_expect" in needed and not [name for name in needed if f"`{name}`" not in MANUAL]
