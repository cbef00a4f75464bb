"""The RWKV World tokenizer against the `rwkv` package's, from its own file, from a GGUF and in the embedded runtime."""

import json
import random
import shutil
from pathlib import Path

import pytest

from gorgon import GorgonError
from gorgon.checkpoints import text
from gorgon.checkpoints.gguf.tokenizer import text_files
from gorgon.packaging.apps.text_export import export_text
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support.families.rwkv_reference import vocabulary_file

BLANK_LINE = 261
END = "<|rwkv_tokenizer_end_of_text|>"
SMALL = [
    *(bytes([byte]) for byte in range(256)),
    b"\n\n",
    b"\n\n ",
    b"\\n'\"",
    b"User",
    b"<s",
    "é".encode()[:1] + b"\xa9s",
]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " One\r\n\r\nAssistant: two\n\n\nthree <|endoftext|> "},
    {"role": "assistant", "content": " Four."},
    {"role": "user", "content": "Five?"},
]


def resolved(folder):
    return text.resolved_folder("world", text.source_paths(folder), {"model_type": "rwkv7"})


def write_small(folder, tokens=SMALL, **files):
    lines = [f"{token_id} {token!r} {len(token)}\n" for token_id, token in enumerate(tokens, start=1)]
    (folder / vocabulary_file().name).write_text("".join(lines))
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("world")
    shutil.copy(vocabulary_file(), folder)
    return resolved(folder)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer(folder)


@pytest.mark.extended
def test_ids_and_bytes_are_the_packages(tokenizer):
    from rwkv.rwkv_tokenizer import TRIE_TOKENIZER

    reference = TRIE_TOKENIZER(str(vocabulary_file()))
    tokens = list(reference.idx2token.values())
    assert tokenizer.vocabulary_bytes() == [b"", *tokens]
    generator = random.Random(0)
    texts = [b"".join(generator.sample(tokens, len(tokens))).decode(errors="ignore"), Path(__file__).read_text()]
    for sample in (*texts, " " * 300 + "-" * 300 + "\n" * 40, "\x00\U0010fffd🦆 é"):
        sample = sample.replace("<|endoftext|>", "")
        assert tokenizer.encode(sample) == reference.encode(sample)
        assert tokenizer.decode(tokenizer.encode(sample)) == sample


def test_a_checkpoint_without_a_template_chats_in_the_world_format(tokenizer):
    turns = "System: Be brief.\n\nUser: One\nAssistant: two\nthree <|endoftext|>\n\nAssistant: Four.\n\nUser: Five?\n\n"
    first, *rest = tokenizer.encode_chat(CHAT)
    assert (first, tokenizer.decode(rest)) == (0, f"{turns}Assistant:")
    assert tokenizer.stop_ids == {0, BLANK_LINE}


@pytest.mark.slow
def test_the_embedded_runtime_takes_the_whole_vocabulary(folder, tmp_path):
    assert export_text(folder, tmp_path).is_file()  # it compares ids and chats before it writes


def test_the_embedded_runtime_takes_the_longest_tokens(tmp_path):
    table = export_text(resolved(write_small(tmp_path, added_tokens={"<s>": 0})), tmp_path / "bundle").read_bytes()
    assert int.from_bytes(table[8:12], "little") == 3


def test_a_blank_line_named_as_eos_keeps_the_id_that_the_model_knows(tmp_path):
    added = {"0": {"content": END}, "263": {"content": "\n\n"}, "264": {"content": "<|tool|>"}}
    config = {"added_tokens_decoder": added, "eos_token": "\n\n", "chat_template": END + "{{ messages[0].content }}"}
    tokenizer = Tokenizer(resolved(write_small(tmp_path, tokenizer_config=config, tokenizer={"model": "stray"})))
    assert tokenizer.encode(f"{END}\n\nUser<|tool|>") == [0, 257, 260, 264]
    assert tokenizer.encode_chat([{"role": "user", "content": "User"}]) == [0, 260]
    assert tokenizer.stop_ids == {0, 257}


def test_another_chat_format_does_not_stop_at_a_blank_line(tmp_path):
    tokenizer = Tokenizer(resolved(write_small(tmp_path, tokenizer_config={"chat_template": "{{ messages }}"})))
    assert tokenizer.stop_ids == {0}


@pytest.mark.parametrize("template", [{}, {"tokenizer.chat_template": "rwkv-world"}])
def test_a_gguf_spells_the_same_tokens_with_escapes(tmp_path, template):
    metadata = {
        "tokenizer.ggml.model": "rwkv",
        "tokenizer.ggml.tokens": ["<|endoftext|>", *(repr(token)[2:-1] for token in SMALL), "[PAD263]"],
        "tokenizer.ggml.token_type": [3, *[1] * len(SMALL), 5],
        "tokenizer.ggml.eos_token_id": 2,  # as flash-linear-attention's configs have it
    }
    own = Tokenizer(resolved(write_small(tmp_path)))
    for name, content in text_files(metadata | template, tmp_path / "model.gguf").items():
        (tmp_path / name).write_bytes(content)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.vocabulary_bytes() == [b"", *SMALL]
    assert (tokenizer.encode_chat(CHAT), tokenizer.stop_ids) == (own.encode_chat(CHAT), own.stop_ids)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda lines: lines[:2000], "is not an id, a token and its length"),
        (lambda lines: lines.replace("b'User' 4", "b'User' 5"), "is not an id, a token and its length"),
        (lambda lines: lines.replace("b'User' 4", "'a' * 3 + 'b' 4"), "malformed"),
        (lambda lines: lines.partition("\n")[2], "lacks a token for some byte"),
        (lambda lines: f"{lines}9999999999 'far' 3", "token id 9999999999"),
    ],
)
def test_a_damaged_vocabulary_is_refused(tmp_path, damage, message):
    path = write_small(tmp_path) / vocabulary_file().name
    path.write_text(damage(path.read_text()))
    with pytest.raises(GorgonError, match=f"{path.name}.*{message}"):
        resolved(tmp_path)
