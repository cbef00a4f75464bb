"""What heads learn from: text that the model writes, the user's files, and the corpus."""

import json
import random

import numpy as np
import pytest
import tokenizers

from gorgon.errors import GorgonError
from gorgon.training.corpus import Example, draft_vocabulary, split
from gorgon.training.data import UserData, read_data, user
from gorgon.training.writer import SelfWriter, UserWriter, cut_loop


def test_the_model_writes_chats_and_long_prompts(base, teacher):
    writer = SelfWriter(teacher, base.tokenizer, 192, long_share=0.9)
    assert writer.closing == len("_\n_assistant\n")
    examples = [example for n in range(3) for example in writer.write(0, 30, random.Random(n))]
    assert all(len(example.tokens) <= 192 for example in examples)
    assert max(example.prompt_length for example in examples) > 100
    assert not any("{passage}" in writer.decode(example.prompt.tolist()) for example in examples)


def test_a_model_without_a_chat_template_continues_text(base, teacher, tmp_path):
    (tmp_path / "tokenizer.json").write_bytes((base.checkpoint.folder / "tokenizer.json").read_bytes())
    examples = SelfWriter(teacher, type(base.tokenizer)(tmp_path), 192, 0.3).write(0, 8, random.Random(0))
    assert len(examples) == 8
    assert all(0 not in example.prompt for example in examples)


HI, ANSWER = [user("hi")], {"role": "assistant", "content": "hello"}


@pytest.mark.parametrize(
    ("name", "content", "chats"),
    [
        ("a.txt", "{braces}", [[user("{braces}")]]),
        ("a.txt", "\ufeffhi\r\n\r\n  \r\n{braces}", [HI, [user("{braces}")]]),
        ("a.jsonl", '\ufeff{"prompt": "hi"}\r\n\r\n"hi"\r\n{"turns": ["hi", "more"]}', [HI] * 3),
        ("a", '{"instruction": "a\u2028b", "input": "c"}', [[user("a\u2028b\n\nc")]]),
        ("a.jsonl", json.dumps({"messages": [*HI, ANSWER]}) + "\n" + json.dumps(HI), [[*HI, ANSWER], HI]),
        ("a.jsonl", '{"conversations": [{"from": "human", "value": "hi"}]}', [HI]),
        ("a.jsonl", '[{"role": "user", "content": [{"type": "text", "text": "hi"}]}]', [HI]),
        ("a.jsonl", '{"prompt": "hi\\ud800"}', [[user("hi?")]]),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_data_files(tmp_path, name, content, chats, encoding):
    path = tmp_path / f"données {name}"
    path.write_bytes((content if encoding == "utf-8" else content.removeprefix("\ufeff")).encode(encoding))
    assert read_data(path).chats == chats


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n \n", "is empty"),
        (b'"hi"\n\n{"prompt": ', "line 3 is not JSON"),
        (b'"hi"\n{"other": 1}', "line 2: no prompt"),
        (b'{"prompt": 7}', "line 1: found 7"),
        (b'{"messages": "hi"}', "line 1: the messages"),
        (b'[{"role": "robot", "content": "hi"}]', "line 1: the role 'robot'"),
        (b'[{"role": "system", "content": "hi"}]', "line 1: the chat has no user"),
        (b'"hi"\n"\xff"', "line 2"),
        (b'"hi"\n' + '"hi"'.encode("utf-16-le"), "line 2: a zero byte"),
        pytest.param(b"[" * 100_000, "line 1 is nested too deeply", id="nesting"),
    ],
)
def test_bad_data_names_the_line(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(GorgonError, match=message):
        read_data(tmp_path / "a.jsonl")


def test_user_answers_are_kept_and_open_prompts_answered(base, teacher, tmp_path):
    records = [{"messages": [*HI, ANSWER, *HI]}, {"text": "x" * 150}, {"prompt": "y" * 500}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    writer = UserWriter(teacher, base.tokenizer, 192, read_data(tmp_path / "a.jsonl"))
    assert [writer.decode(example.answer.tolist()) for example in writer.given] == ["hello", "x" * 95, "x" * 53]
    assert writer.skipped == 1
    assert len(writer.write(0, 16, random.Random(0))) == 4
    assert writer.write(16, 16, random.Random(0)) is None


def test_bos_opens_each_piece_of_a_document_and_no_answer(base, teacher, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(base.checkpoint.folder / "tokenizer.json"))
    backend.post_processor = tokenizers.processors.TemplateProcessing("B $A", special_tokens=[("B", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    writer = UserWriter(teacher, type(base.tokenizer)(tmp_path), 192, UserData([[*HI, ANSWER]], ["x" * 150]))
    assert [np.flatnonzero(example.tokens == 0).tolist() for example in writer.given] == [[0]] * 3


def test_corpus_helpers():
    assert cut_loop([1, 2] * 50) == [1, 2] * 8
    assert cut_loop(list(range(99))) == list(range(99))
    examples = [Example.of([n % 5], [9, 9, 9, 7]) for n in range(10)] + [Example.of([6], [8] * 99)]
    assert draft_vocabulary(examples, 12, 2).tolist() == [7, 9]
    training, held_out = ({example.prompt[0] for example in part} for part in split(examples))
    assert training and held_out and not training & held_out
    with pytest.raises(GorgonError, match="two different prompts"):
        split(examples[:1])
