"""Fuzzes the table's parser, and everything that a table drives, under AddressSanitizer and UBSan."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from gorgon.packaging.apps.text_export import samples, unicode
from gorgon.packaging.apps.text_export.native import SOURCE_FOLDER
from tests.runtime.native.support import FUZZ_OPTIONS
from tests.support.chat_formats import FORMATS, SNIPPETS
from tests.support.tokenizer_pipelines import PIPELINES, save, table_of

pytestmark = pytest.mark.skipif(not shutil.which("clang"), reason="libFuzzer comes with clang")


def shrunk(tokenizer):
    """With fewer merges, so that mutations fall elsewhere too."""
    description = json.loads(tokenizer.to_str())
    model = description["model"]
    dropped = {left + right for left, right in model["merges"][100:]}
    model["merges"] = [pair for pair in model["merges"][:100] if not dropped & {*pair, "".join(pair)}]
    model["vocab"] = {piece: i for i, piece in enumerate(piece for piece in model["vocab"] if piece not in dropped)}
    description["post_processor"] = None
    return Tokenizer.from_str(json.dumps(description))


@pytest.fixture(scope="module")
def fuzzer(tmp_path_factory):
    program = tmp_path_factory.mktemp("fuzzer") / "fuzz"
    sources = [Path(__file__).with_name("fuzz.c"), *SOURCE_FOLDER.glob("*.c")]
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    sanitizers = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    sanitizers += ["-fno-sanitize-coverage=trace-cmp"]  # tracing every index check leaves time for few runs
    command = ["clang", "-std=c11", "-g", *warnings, *sanitizers, f"-I{SOURCE_FOLDER}", *sources, "-o", program]
    subprocess.run(command, check=True)
    return program


@pytest.mark.parametrize("seconds", [5, pytest.param(240, marks=pytest.mark.slow)])
def test_fuzz(fuzzer, seconds, tmp_path, monkeypatch):
    decompositions, ranks, compositions = unicode._nfc_data()
    few = dict(list(decompositions.items())[:60]), ranks, compositions[:60]
    monkeypatch.setattr(unicode, "_nfc_data", lambda: few)
    corpus = tmp_path / "corpus"
    corpus.mkdir()
    text = " ".join(samples.texts(4, ["<|im_end|>", "t24 é", "t31 é", "[INST]"])[4:]).encode()
    for index, (name, template) in enumerate([*FORMATS.items(), *(("some-bytes", snippet) for snippet in SNIPPETS)]):
        table = table_of(save(shrunk(PIPELINES[name]()), tmp_path / "model", template))
        (corpus / str(index)).write_bytes(table + (text if name in FORMATS else b"a,b"))
    options = [*FUZZ_OPTIONS, f"-max_total_time={seconds}", "-timeout=60", f"-artifact_prefix={tmp_path}/"]
    options += ["-entropic_scale_per_exec_time=1"]
    result = subprocess.run([fuzzer, *options, corpus], capture_output=True, text=True, errors="replace")
    assert result.returncode == 0, result.stderr[-4000:]
