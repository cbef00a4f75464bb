"""The C tokenizer against `tokenizers`, and its streamed text against the Python engine's."""

import json
import random
import unicodedata
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers

from gorgon.errors import GorgonError
from gorgon.packaging.apps.text_export import samples
from gorgon.packaging.apps.text_export.verify import expected_stream
from tests.support.tokenizer_pipelines import PIPELINES, added_tokens, both, byte_level, save, split_bytes

ROOT = Path(__file__).parents[4]


def real_text():
    return [(ROOT / name).read_text() for name in ("LICENSE", "README.md", "gorgon/runtime/text/tokenizer.py")]


def assert_same_ids(native, reference, texts):
    for text in texts:
        assert native.encode(text) == reference.encode(text).ids, ascii(text[:200])


def assert_same_streams(native, python, count):
    generator = random.Random(1)
    for text in samples.texts(count, ["<think>", "</s>"], seed=2):
        ids = python.encode(text)
        for _ in range(generator.randrange(4)):
            ids.insert(generator.randint(0, len(ids)), generator.randrange(-1, min(python.size + 2, 600)))
        starts = [generator.randint(0, len(text)) for _ in range(generator.randrange(3))]
        stop = [text[start : start + generator.randrange(6)] + generator.choice(["", "é"]) for start in starts]
        cut = generator.choice([0, generator.randint(0, len(ids))])
        case = ids[cut:], ids[:cut], stop
        assert native.stream(*case) == expected_stream(python, *case), ascii((text, case))


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline(name, tmp_path):
    reference = PIPELINES[name]()
    native, python = both(save(reference, tmp_path))
    assert_same_ids(native, reference, samples.texts(1500, added_tokens(reference), seed=1) + real_text())
    assert_same_streams(native, python, 300)


def test_real_tokenizer(real_folder):
    reference = Tokenizer.from_file(str(real_folder / "tokenizer.json"))
    native, python = both(real_folder, check=True)
    assert_same_ids(native, reference, samples.texts(3000, added_tokens(reference), seed=1) + real_text())
    assert_same_streams(native, python, 300)
    assert native.has_chat == ("gpt2" not in str(real_folder))


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", ["isolated", "removed", "contiguous", "merged_with_previous", "merged_with_next"])
def test_split_behaviour(behavior, invert, tmp_path):
    reference = split_bytes(r"\s|(?:th|a)(e)?[a-z]{2,}|[.?]{2}", behavior, invert)
    assert_same_ids(both(save(reference, tmp_path))[0], reference, samples.texts(400, ()))


def test_nfc_of_everything_that_decomposes_or_combines(tmp_path):
    reference = byte_level(pre_tokenizers.ByteLevel(use_regex=False), normalizer=normalizers.NFC())
    characters = list(map(chr, range(0x30000)))
    marks = list(filter(unicodedata.combining, characters))
    composed = [character for character in characters if unicodedata.normalize("NFD", character) != character]
    generator = random.Random(0)
    texts = composed + [unicodedata.normalize("NFD", character) for character in composed]
    for text in generator.sample([text for text in texts if not "\uac00" <= text <= "\ud7a3"], 8000):
        texts.append(text + "".join(generator.choices(generator.choice([marks, marks[:40]]), k=3)))
    assert_same_ids(both(save(reference, tmp_path))[0], reference, ["".join(texts), " ".join(texts)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen", "phi4", "flags-prepend"])
def test_every_character(name, tmp_path):
    reference = PIPELINES[name]()
    codes = [*range(0xD800), *range(0xE000, 0x40000), *range(0x40000, 0x110000, 97), *range(0xE0000, 0xE0200)]
    texts = ["a{0}a 7{0}7 {0}.'{0}\n{0} t24 é{0}".format(chr(code)) for code in codes]
    chunks = ["".join(texts[start : start + 200]) for start in range(0, len(texts), 200)]
    assert_same_ids(both(save(reference, tmp_path))[0], reference, chunks)


@pytest.mark.parametrize("name", ["qwen", "phi4", "flags-prepend"])
def test_long_runs(name, tmp_path):
    reference = PIPELINES[name]()
    runs = ["a", "A", " ", "\n", " \n", "7", "<", "\u0301\u0323", "t8 é \n\n"]
    assert_same_ids(both(save(reference, tmp_path))[0], reference, [run * (20000 // len(run)) + "x" for run in runs])


def test_a_pattern_that_would_take_quadratic_time_fails_instead(tmp_path):
    native, _ = both(save(split_bytes(r"\s+x"), tmp_path))
    with pytest.raises(GorgonError, match="takes too long"):
        native.encode(" " * 20000)


@pytest.mark.parametrize(
    "bad", [b"\x80", b"\xc0\xaf", b"\xe2\x82", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\xf6\x80\x80\x80"]
)
def test_bytes_that_are_not_utf8_are_refused(bad, tmp_path):
    native, _ = both(save(PIPELINES["gpt2"](), tmp_path))
    with pytest.raises(GorgonError, match="not UTF-8 at byte 2"):
        native.encode(b"ab" + bad)


def test_broken_characters_and_overlapping_stop_strings(tmp_path):
    reference = PIPELINES["llama2"]()
    native, python = both(save(reference, tmp_path))
    generator = random.Random(0)
    for _ in range(3000):
        alphabet = generator.choice([b"ab", b"a\x80\x90\xa0\xbf\xc2\xe0\xed\xf0\xf4\xff"])
        ids = [reference.token_to_id(f"<0x{byte:02X}>") for byte in generator.choices(alphabet, k=12)]
        stop = ["".join(generator.choices("aab\ufffd", k=generator.randint(2, 6))) for _ in range(2)]
        assert native.stream(ids[3:], ids[:3], stop) == expected_stream(python, ids[3:], ids[:3], stop)


def test_stop_strings_that_spell_special_tokens(tmp_path):
    reference = PIPELINES["llama2"]()
    native, python = both(save(reference, tmp_path))
    generator = random.Random(0)
    pieces = {"a": "<0x61>", "\ufffd": "<0xC2>", "<s>": "<s>", "<|im_end|>": "<|im_end|>"}
    a, special = (reference.token_to_id(pieces[text]) for text in ("a", "<s>"))
    assert native.stream([a, special, a], [], ["<s>"]) == [("a", False), *[("", True)] * 3]
    for _ in range(1000):
        ids = [reference.token_to_id(piece) for piece in generator.choices([*pieces.values()], k=12)]
        stop = ["".join(generator.choices([*pieces], k=generator.randint(1, 4))) for _ in range(2)]
        assert native.stream(ids[3:], ids[:3], stop) == expected_stream(python, ids[3:], ids[:3], stop)


def test_stop_ids_and_defaults(tmp_path):
    reference = PIPELINES["gpt2"]()
    settings = {"eos_token_id": [7, 9000], "temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    (save(reference, tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    native, _ = both(tmp_path)
    assert native.stop_ids == {
        7,
        9000,
        *map(reference.token_to_id, ["</s>", "<|im_end|>", "<|eot_id|>", "<end_of_turn>"]),
    }
    assert native.generation_defaults == {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert native.size == reference.get_vocab_size()


def test_threads_share_a_table(tmp_path):
    reference = PIPELINES["qwen"]()
    native, _ = both(save(reference, tmp_path))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(native.encode, real_text() * 8))
    assert results == [reference.encode(text).ids for text in real_text()] * 8
