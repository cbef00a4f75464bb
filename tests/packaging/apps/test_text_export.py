"""What the exporter refuses, that its check can fail, and what a damaged table does."""

import random
import re
import struct

import numpy as np
import pytest
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors

from gorgon.errors import GorgonError
from gorgon.packaging.apps.text_export import TEXT_TABLE, export_text, jinja_builtins, native, pipeline, program, table
from gorgon.packaging.apps.text_export.native import SOURCE_FOLDER, NativeText
from gorgon.packaging.apps.text_export.patterns import Step
from tests.support.chat_formats import FORMATS
from tests.support.tokenizer_pipelines import PIPELINES, save, table_of


def split(pattern):
    return pre_tokenizers.Split(Regex(pattern), "isolated")


@pytest.mark.parametrize("name", ["llama3", "qwen", "gemma", "mistral", "phi3"])
def test_each_family_passes_the_check(name, tmp_path):
    source = save(PIPELINES[name](), tmp_path / "model", FORMATS[name])
    path = export_text(source, tmp_path / "bundle")
    assert list(path.parent.iterdir()) == [tmp_path / "bundle" / TEXT_TABLE]
    assert path.read_bytes() == table_of(source)


@pytest.mark.parametrize(
    ("part", "value", "cause"),
    [
        ("model", models.Unigram([("a", -1.0)], 0), "model is Unigram"),
        ("model", models.WordPiece({"[UNK]": 0}), "model is WordPiece"),
        ("model", models.BPE({"a": 0}, [], dropout=0.1), "has dropout"),
        ("model", models.BPE({"a": 0}, [], end_of_word_suffix="</w>"), "has end_of_word_suffix"),
        ("model", models.BPE({"a": 0}, [], unk_token="?"), "unk_token"),
        ("normalizer", normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()]), "normaliser Lowercase"),
        ("normalizer", normalizers.Replace(Regex(" +"), " "), "Replace normaliser"),
        ("pre_tokenizer", pre_tokenizers.Whitespace(), "pre-tokeniser Whitespace"),
        ("pre_tokenizer", pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(), split("a")]), "after ByteLevel"),
        ("pre_tokenizer", split("(ab)+"), "unsupported syntax at '+'"),
        ("pre_tokenizer", split("a+?b"), "unsupported syntax at '?b'"),
        ("pre_tokenizer", split(r"\s+$"), "unsupported syntax at '$'"),
        ("pre_tokenizer", split("(?i:ss)"), "unsupported syntax at 'ss)'"),
        ("pre_tokenizer", split("a|b*"), "can match empty text"),
        ("pre_tokenizer", split("|".join(map(str, range(2000)))), "nested too deeply"),
        ("post_processor", processors.TemplateProcessing(single="$A $A"), "repeats or drops the text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tokenizer_is_refused_by_name(part, value, cause, tmp_path):
    tokenizer = PIPELINES["gpt2"]()
    setattr(tokenizer, part, value)
    with pytest.raises(GorgonError, match=re.escape(cause)):
        export_text(save(tokenizer, tmp_path), tmp_path, check=False)
    assert not (tmp_path / TEXT_TABLE).exists()


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ messages[0].content | wordcount }}", "the filter wordcount"),
        ("{% if messages[-1].role == 'assistant' %}{{ 1.5 }}{% endif %}", "roles assistant.*the constant 1.5"),
        ("{% for key, value in messages[0].items() %}{{ key }}{% endfor %}", "For statement at line 1"),
        ("{% if %}", "invalid at its line 1"),
    ],
)
def test_a_template_is_refused_by_name_and_the_old_table_stays(template, cause, tmp_path):
    (tmp_path / TEXT_TABLE).write_bytes(b"old")
    with pytest.raises(GorgonError, match=cause):
        export_text(save(PIPELINES["gpt2"](), tmp_path, template), tmp_path)
    assert (tmp_path / TEXT_TABLE).read_bytes() == b"old"


def test_the_check_catches_a_wrong_export(tmp_path, monkeypatch):
    save(PIPELINES["smollm2"](), tmp_path, FORMATS["llama3"])
    with monkeypatch.context() as patch, pytest.raises(GorgonError, match=r"the ids of .* would differ"):
        patch.setattr(pipeline, "_BYTE_LEVEL_PATTERN", pipeline._BYTE_LEVEL_PATTERN.replace(r"\s+(?!\S)|", ""))
        export_text(tmp_path, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(GorgonError, match=r"prompt for .* would differ"):
        patch.setitem(jinja_builtins._STRIPPED_ENDS, "strip", 1)
        export_text(tmp_path, tmp_path)


def test_the_check_names_a_missing_compiler(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(GorgonError, match="no-such-compiler is not on PATH"):
        native._library.__wrapped__()


def test_an_output_that_cannot_be_written_is_named(tmp_path):
    save(PIPELINES["gpt2"](), tmp_path)
    with pytest.raises(GorgonError, match=r"cannot write .*text\.bin"):
        export_text(tmp_path, tmp_path / "tokenizer.json", check=False)


@pytest.mark.parametrize(
    ("names", "c_type", "prefix"),
    [
        (table.Section, "GtSectionName", "GT_"),
        (pipeline.Stage, "GtStageKind", "GT_STAGE_"),
        (Step, "GtPatternStep", "GT_STEP_"),
        (program.Op, "GtOperation", "GT_OP_"),
        (program.Kind, "GtKind", "GT_KIND_"),
    ],
)
def test_python_and_c_number_things_alike(names, c_type, prefix):
    headers = re.sub(r"(?s)/\*.*?\*/", "", "".join(path.read_text() for path in SOURCE_FOLDER.glob("*.h")))
    members = re.findall(rf"{prefix}(\w+),", re.search(rf"{{([^{{}}]*)}} {c_type};", headers)[1])
    assert members == [member.name for member in names]


@pytest.fixture(scope="module")
def good_table(tmp_path_factory):
    return table_of(save(PIPELINES["llama3"](), tmp_path_factory.mktemp("model"), FORMATS["llama3"]))


def test_any_damage_is_noticed(good_table):
    generator = random.Random(0)
    for position in [*range(140), *generator.sample(range(len(good_table)), 300)]:
        flipped = bytearray(good_table)
        flipped[position] ^= 1 << generator.randrange(8)
        for damaged in (bytes(flipped), good_table[:position]):
            with pytest.raises(GorgonError, match=r"text table.*package the model again"):
                NativeText(damaged)


def test_another_version_is_named(good_table):
    with pytest.raises(GorgonError, match="format version 4, and this runtime reads 3"):
        NativeText(good_table[:8] + struct.pack("<I", 4) + good_table[12:])


def test_an_index_out_of_range_is_noticed_under_a_right_checksum(good_table):
    words = np.frombuffer(good_table, "<u4")[5:].copy()
    assert table.seal(words) == good_table
    words[-2] = 2**31  # a child of the chat format's root
    with pytest.raises(GorgonError, match="damaged"):
        NativeText(table.seal(words))
