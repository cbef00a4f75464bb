"""The state's schema: both hosts' views are made from it, and both treat a missing capability as absent."""

import shutil
from dataclasses import replace

import pytest

from gorgon import Engine, GorgonError
from gorgon.formats import state
from gorgon.formats.manifest import Manifest, TensorSpec
from gorgon.formats.state import ENTRIES, Capacity, Dimension, StateTensor, Writer
from gorgon.runtime.generate import generated_files
from tests.runtime.native.support import PROGRAMS, SOURCES, run, seal

EXTRA = StateTensor("extra", "float32", (ENTRIES, Dimension("extras", 5)), Writer.HOST, "Is new.", capability="later")
EXTENDED = (*state.SCHEMA, EXTRA)


def test_the_generated_files_are_current():
    stale = [path for path, text in generated_files().items() if (SOURCES.parent / path).read_text() != text]
    assert not stale, "run `python -m gorgon.runtime.generate`"


def test_a_tensor_of_a_capability_is_listed_only_with_it(monkeypatch):
    monkeypatch.setattr(state, "SCHEMA", EXTENDED)
    capacity = Capacity(sequences=3, rows=8, context=65, vocabulary=33)
    without = state.tensors(capacity)
    assert state.tensors(capacity, ("later",)) == {**without, "extra": ("float32", (3, 5))}
    assert "extra" not in without
    assert without["page_table"] == ("int32", (3, 3))
    assert without["token_mask"] == ("int32", (8, 2))


@pytest.fixture
def variant_of(copied):
    """Makes a copy of the bundle with those capabilities, and perhaps with the tensor of one."""

    def made(capabilities, shape=None, dtype="float32"):
        manifest = Manifest.read(copied)
        added = [TensorSpec("extra", "state", dtype, (manifest.limits.sequences, *shape))] if shape else []
        seal(copied, replace(manifest, capabilities=capabilities, tensors=(*manifest.tensors, *added)))
        return copied

    return made


@pytest.fixture
def later_python(monkeypatch):
    monkeypatch.setattr("gorgon.runtime.backends.base.SCHEMA", EXTENDED)


@pytest.fixture(scope="module")
def later_c(tmp_path_factory):
    """A program that binds a bundle's state, built from sources whose schema has gained a tensor."""
    folder = tmp_path_factory.mktemp("later")
    sources = shutil.copytree(SOURCES, folder / "native")
    for path, text in generated_files(EXTENDED).items():
        (folder / path).write_text(text)
    units = [path for path in sources.glob("*/*.c") if path.parent.name != "examples"]
    flags = [f"-I{sources}", f"-I{sources / 'include'}", "-pthread", "-lm", "-ldl"]
    run("cc", PROGRAMS / "bind_extra.c", *units, *flags, "-o", folder / "bind")
    return folder / "bind"


@pytest.mark.parametrize("capabilities", [(), ("unknown",)])
def test_a_library_without_the_capability_runs(later_python, later_c, variant_of, plain, capabilities):
    folder = variant_of(capabilities)
    expected = plain.generate("abc", max_tokens=4, ignore_eos=True, temperature=0)
    with Engine(folder, speculation="off") as engine:
        assert engine.internals.library.state.extra is None
        assert engine.generate("abc", max_tokens=4, ignore_eos=True, temperature=0).token_ids == expected.token_ids
    assert run(later_c, folder).split() == ["absent", *map(str, expected.token_ids)]


def test_a_library_with_the_capability_has_its_tensor(later_python, later_c, variant_of):
    folder = variant_of(("unknown", "later"), shape=(7,))  # that width is the compiler's choice
    with Engine(folder, speculation="off") as engine:
        assert engine.internals.library.state.extra.shape == (engine.manifest.limits.sequences, 7)
    assert run(later_c, folder).startswith("width 7\n")


def test_a_capability_without_its_tensor_is_damage(later_python, later_c, variant_of):
    folder = variant_of(("later",))
    with pytest.raises(GorgonError, match=r"damaged \(extra\)"):
        Engine(folder, speculation="off")
    assert "damaged (extra)" in run(later_c, folder)


@pytest.mark.parametrize(("shape", "dtype"), [((7,), "int32"), ((7, 1), "float32"), ((0,), "float32")])
def test_c_refuses_a_tensor_of_another_layout(later_c, variant_of, shape, dtype):
    assert "damaged (extra)" in run(later_c, variant_of(("later",), shape, dtype))
