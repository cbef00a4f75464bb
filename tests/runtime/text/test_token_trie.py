"""An added token that has text is allowed wherever its text is, and wherever a rule names it."""

import json

import numpy as np
import pytest
import tokenizers
from tokenizers import AddedToken

from gorgon.checkpoints.gguf.header import read_header
from gorgon.checkpoints.gguf.tokenizer import text_files
from gorgon.runtime.text.grammar import Grammars
from gorgon.runtime.text.tokenizer import Tokenizer

TAGS = ["<think>", "</think>", "<div>", "<table>", "[THINK]"]
STRING = {"type": "json_object", "schema": {"type": "string"}}


def byte_level():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=300, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(["name named names"], trainer)
    return backend


def sentencepiece():
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *'▁"name', "na", "me", "name", "▁name"]
    merges = [("n", "a"), ("m", "e"), ("na", "me"), ("▁", "name")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return backend


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def vocabulary(request, tmp_path_factory):
    backend = request.param()
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.add_special_tokens(["</s>", "<|user|>"])
    spare = [f"<unused{number}>" for number in range(40)]  # so that the tags lie in several words of a mask
    backend.add_tokens([AddedToken(text, special=False) for text in [*TAGS[:2], *spare, *TAGS[2:]]])
    folder = tmp_path_factory.mktemp("vocabulary")
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')
    return Vocabulary(folder)


class Vocabulary:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.grammars = Grammars(self.tokenizer, self.tokenizer.size)
        self.id_of = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id
        self.end = min(self.tokenizer.stop_ids)

    def allows(self, response_format, *pieces):
        """Whether these tokens are a whole answer. It is asked one token at a time, and as one draft."""
        tokens = [*map(self.id_of, pieces), self.end]
        masks = np.zeros((len(tokens), -(-self.tokenizer.size // 32)), np.int32)
        constraint = self.grammars.compile(response_format)
        assert constraint.fill_masks([0, *tokens[:-1]], range(-1, len(tokens) - 1), masks)
        for token, drafted in zip(tokens, masks, strict=True):
            mask = np.zeros_like(masks[:1])
            constraint.fill_masks([0], [-1], mask)
            assert (mask[0] == drafted).all()
            if not drafted[token // 32] >> token % 32 & 1:
                return False
            constraint.advance([token])
        return True

    def forced(self, response_format):
        """The tokens of a format that has one answer."""
        constraint = self.grammars.compile(response_format)
        answer = []
        masks = np.zeros((1, -(-self.tokenizer.size // 32)), np.int32)
        while True:
            constraint.fill_masks([0], [-1], masks)
            token = int(np.flatnonzero(np.unpackbits(masks.view(np.uint8), bitorder="little"))[-1])
            if token == self.end:
                return answer
            assert constraint.forced_tokens()[:1] in ([token], [])
            constraint.advance([token])
            answer.append(token)


def regex(pattern):
    return {"type": "regex", "regex": pattern}


def grammar(text):
    return {"type": "grammar", "grammar": text}


@pytest.mark.parametrize("tag", TAGS)
@pytest.mark.parametrize(
    "response_format",
    [STRING, regex('"[^"]*"'), grammar('root ::= "\\"" [^"]* "\\""'), grammar('start: /"[^"]*"/')],
    ids=["json", "regex", "gbnf", "lark"],
)
def test_a_tag_is_allowed_in_a_string(vocabulary, response_format, tag):
    assert vocabulary.allows(response_format, '"', tag, "a", tag, '"')
    assert not vocabulary.allows(response_format, tag, '"')
    assert not vocabulary.allows(response_format, '"', "<|user|>", '"')


def test_a_tag_counts_as_its_characters(vocabulary):
    short = {"type": "json_object", "schema": {"type": "string", "maxLength": 6}}
    assert vocabulary.allows(short, '"', "<div>", "a", '"')
    assert not vocabulary.allows(short, '"', "<table>", '"')
    assert not vocabulary.allows(regex("[a-z]*"), "<div>")


def test_a_rule_that_names_a_tag_comes_before_its_text(vocabulary):
    for end in ("</think>", f"<[{vocabulary.id_of('</think>')}]>"):
        thought = grammar(f"start: <think> /(.|\\n)*/ {end} /a+/")
        assert vocabulary.allows(thought, "<think>", "n", "<div>", "<think>", "</think>", "a")
        assert not vocabulary.allows(thought, "<think>", "n", "</think>", "n", "</think>", "a")


@pytest.mark.parametrize("text", ["name name", " name", "a<div>name</think>", "<|user|></s>", "e\u0301", "name " * 400])
def test_forced_text_comes_out_as_it_is(vocabulary, text):
    tokens = vocabulary.forced({"type": "json_object", "schema": {"const": text}})
    assert json.loads(b"".join(map(vocabulary.tokenizer.token_bytes, tokens))) == text
    assert (vocabulary.id_of("<div>") in tokens) == ("<div>" in text)
    assert (vocabulary.id_of("name") in tokens) == (text != " name" and "name" in text)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma-4", "qwen2", "llama-spm"])
def test_real_vocabularies_get_llguidances_own_masks_and_their_tags(llama_cpp, tmp_path, name):
    from llguidance import LLMatcher, LLTokenizer

    path = llama_cpp.source / "models" / f"ggml-vocab-{name}.gguf"
    for file, content in text_files(read_header(path).metadata, path).items():
        (tmp_path / file).write_bytes(content)
    tokenizer = Tokenizer(tmp_path)
    tags = {token for token in tokenizer.added_tokens if tokenizer.has_text(token)} - tokenizer.stop_ids
    pattern = r'\{"first name": "[^"]{1,40}", "café": \d\}'
    theirs = LLTokenizer(tokenizer.to_json(), tokenizer.size, sorted(tokenizer.stop_ids))
    reference = LLMatcher(theirs, LLMatcher.grammar_from_regex(pattern))
    constraint = Grammars(tokenizer, tokenizer.size).compile(regex(pattern))
    masks = np.zeros((1, -(-tokenizer.size // 32)), np.int32)
    gained = set()
    for token in theirs.tokenize_str('{"first name": "Zoë 🐍", "café": 7}'):
        constraint.fill_masks([0], [-1], masks)
        ours, expected = (
            set(np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist())
            for mask in (masks.tobytes(), reference.compute_bitmask())
        )
        assert ours - tags == expected - tags
        gained |= ours & tags
        constraint.advance([token])
        reference.consume_token(token)
    assert gained == {token for token in tags if '"' not in tokenizer.added_tokens[token]}
