"""Bad bundles and bad arguments get one line that names the cause."""

import ctypes
import json
import re
import shutil
from ctypes import byref, c_void_p
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gorgon.formats.manifest import Manifest, Variant
from tests.runtime.native.binding import ModelOptions, NativeError, Options, Statistics
from tests.runtime.native.support import DAMAGES, HOT, outcome, seal


def refused(runtime, folder, status, path, detail=""):
    with pytest.raises(NativeError, match=rf"^{status}: .*{re.escape(str(path))}\b.*{detail}[^\n]*$"):
        runtime.open(folder)


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_file_names_it(runtime, drafting_bundle, tmp_path, damage):
    paths = sorted(drafting_bundle.iterdir())
    assert {"manifest.json", "model.so", "text.bin", "draft.safetensors"} < {path.name for path in paths}
    for path in paths:
        folder = shutil.copytree(drafting_bundle, tmp_path / path.name.replace(".", "-"))
        DAMAGES[damage](folder / path.name, path.read_bytes())
        refused(runtime, folder, "BUNDLE", folder / path.name)


def test_hashes_are_right_at_every_length(runtime, copied):
    for length in range(130):
        (copied / f"note-{length}").write_bytes(bytes(range(length)))
    seal(copied)
    runtime.open(copied).close()


def test_one_changed_digit_in_the_manifest_is_found(runtime, copied):
    path = copied / "manifest.json"
    path.write_text(re.sub(r'("role": "arena", "dtype": "uint8", "shape": \[)\d', r"\1", path.read_text()))
    refused(runtime, copied, "BUNDLE", path)


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (lambda fields: fields.update(format_version=2), "format_version 2 and this runtime reads 1"),
        (lambda fields: fields.update(abi_version=7), "abi_version 7"),
        (lambda fields: fields.update(backend="cuda"), "compiled for GPUs"),
        (lambda fields: fields.update(backend=None, platform="cuda", files={"model.cuda": "0"}), "compiled for GPUs"),
        (lambda fields: fields.update(variants=[]), "variants"),
        (lambda fields: fields.update(symbol_prefix="other"), "lacks plant"),
        (lambda fields: fields["files"].pop("model.so"), "not linked into this program"),
        (lambda fields: fields["files"].update({"../x": "0"}), "files"),
        (lambda fields: fields["limits"].update(context=4096), "tokens"),
        (lambda fields: fields["limits"].update(rows=-1), "limits"),
        (lambda fields: fields["tensors"].pop(0), "tokens"),
        (lambda fields: fields.update(capabilities=[1]), "capabilities"),
        (lambda fields: fields["tensors"][-1].update(shape=[2**40, 2**40]), "arena"),
        (lambda fields: fields["tensors"][-1].update(role="new"), "arena"),
    ],
)
def test_a_mismatched_manifest_is_refused(runtime, copied, change, detail):
    path = copied / "manifest.json"
    fields = json.loads(path.read_text())
    del fields["checksum"]
    change(fields)
    path.write_text(json.dumps(fields))
    refused(runtime, copied, "BUNDLE", path, detail)


def test_unknown_keys_are_ignored(runtime, copied):
    fields = json.loads((copied / "manifest.json").read_text())
    del fields["checksum"]
    (copied / "manifest.json").write_text(json.dumps({**fields, "recipes": None, "later": [{"x": 1e999}]}, indent=1))
    runtime.open(copied).close()


@pytest.mark.parametrize("change", [np.ravel, lambda array: array.view(np.int32), lambda array: array[:-1]])
def test_weights_of_another_layout_are_refused(runtime, copied, change):
    path = copied / "weights.safetensors"
    tensors = load_file(path)
    name = max(tensors, key=lambda name: tensors[name].ndim)
    save_file({**tensors, name: change(tensors[name])}, path)
    refused(runtime, copied, "BUNDLE", path, name)


def test_files_that_match_their_hashes_are_still_checked(runtime, copied):
    for name, status in [("model.so", "DEVICE"), ("text.bin", "BUNDLE")]:
        (copied / name).write_bytes(b"something else" * 20)
        seal(copied)
        refused(runtime, copied, status, copied / name)
    (copied / "text.bin").unlink()
    seal(copied)
    refused(runtime, copied, "BUNDLE", copied, "has no text.bin; make it with `gorgon package`")


def test_the_best_variant_that_the_cpu_runs_is_chosen(runtime, copied, monkeypatch):
    [own] = Manifest.read(copied).variants
    future, absent = Variant("future", ("AVX4096",)), Variant("absent", ())
    seal(copied, variants=(future, own, absent))
    for wanted in ("", "future"):
        monkeypatch.setenv("GORGON_ISA", wanted)
        with runtime.open(copied) as model:
            assert model.info.isa.decode() == own.isa
    monkeypatch.setenv("GORGON_ISA", "absent")
    refused(runtime, copied, "BUNDLE", copied, "lacks plant for absent")
    seal(copied, variants=(replace(own, cpu_features=(*own.cpu_features, "AVX4096")),))
    refused(runtime, copied, "DEVICE", copied / "model.so", "this CPU lacks AVX4096")


def test_a_bundle_replaced_under_an_open_model_loads_its_own_code(runtime, copied, drafting_bundle, plain):
    with runtime.open(copied) as old:
        shutil.rmtree(copied)
        shutil.copytree(drafting_bundle, copied)
        with runtime.open(copied, "drafter") as new, old.session() as first, new.session() as second:
            for session in (first, second):
                assert outcome(session.generate("a", **HOT)) == outcome(plain.generate("a", **HOT))


@pytest.mark.parametrize(
    "options", [{"threads": -1}, {"context_size": 513}, {"draft_rows": 65}, {"speculation": "drafter"}, {"size": 8}]
)
def test_bad_model_options_are_named(runtime, bundle, options):
    with pytest.raises(NativeError, match=f"ARGUMENT: .*{next(iter(options))}"):
        runtime.open(bundle, **options)


@pytest.mark.parametrize(
    ("prompt", "options", "word"),
    [
        ("", {}, "empty"),
        (b"\xff", {}, "UTF-8"),
        ([], {}, "no messages"),
        ([{"role": "user", "content": None}], {}, "NULL"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"repetition_penalty": 0}, "gorgon_default_options"),
        ("a", {"logit_bias": {258: 1.0}}, "logit_bias token"),
        ("a", {"logit_bias": {5: float("nan")}}, "logit_bias value"),
        ("a", {"stop": ["x"] * 65}, "stop strings"),
        ("a", {"stop": [None]}, "NULL"),
    ],
)
def test_bad_requests_are_named_and_cost_no_state(session, prompt, options, word):
    session.generate("abcd", max_tokens=1)
    with pytest.raises(NativeError, match=f"ARGUMENT: .*{word}"):
        session.generate(prompt, **options)
    session.generate("abcde", max_tokens=1)
    assert session.statistics.cached_tokens == 4


def test_null_is_refused_or_harmless(runtime, bundle, session):
    handle = c_void_p(1)
    for name, *arguments in [
        ("open", None, None, byref(handle)),
        ("open", b"", None, byref(handle)),
        ("open", b"\xff\n" * 5000, None, byref(handle)),
        ("open", bytes(bundle), None, None),
        ("get_model_info", None, None),
        ("default_options", session.model.handle, None),
        ("session_open", None, byref(handle)),
        ("generate", None, b"a", None, None, None),
        ("generate", session.handle, None, None, None, None),
        ("request", session.handle, None, None, None),
        ("reset", None),
        ("get_statistics", session.handle, None),
    ]:
        with pytest.raises(NativeError, match="ARGUMENT"):
            runtime.call(name, *arguments)
    assert handle.value is None
    with pytest.raises(NativeError, match=r"BUNDLE: cannot read no\?\?where/manifest.json"):
        runtime.call("open", b"no\xff\nwhere", None, byref(handle))
    for name in ("close", "session_close", "cancel"):
        getattr(runtime.c, f"gorgon_{name}")(None)
    runtime.call("generate", session.handle, b"a" * 500, None, None, None)
    assert session.statistics.generated_tokens > 0


def test_structs_from_a_later_header_work_until_they_ask_for_more(runtime, bundle, session):
    def later(struct):
        return type("Later", (struct,), {"_fields_": [("extra", ctypes.c_int64)]})(extra=9)

    options, statistics = later(Options), later(Statistics)
    runtime.call("default_options", session.model.handle, byref(options))
    options.max_tokens = 1
    runtime.call("generate", session.handle, b"abc", byref(options), None, None)
    runtime.call("get_statistics", session.handle, byref(statistics))
    assert (statistics.size, statistics.prompt_tokens, statistics.extra) == (ctypes.sizeof(statistics), 3, 0)
    with pytest.raises(NativeError, match=r"ARGUMENT: options sets a field that runtime \S+ lacks"):
        runtime.call("open", bytes(bundle), byref(later(ModelOptions)), byref(c_void_p()))
