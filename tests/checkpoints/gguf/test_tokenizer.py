"""A GGUF's tokenizer, against sentencepiece, tokenizers and llama.cpp."""

import io
import json
import random
import re
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers

from gorgon import GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.gguf.header import read_header
from gorgon.checkpoints.gguf.tokenizer import text_files
from gorgon.checkpoints.gguf.tokenizer.splits import SPLITS
from gorgon.packaging.apps.text_export import export_text
from gorgon.runtime.text.tokenizer import Tokenizer

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
PIECES = [
    *"Hello world the CamelCase HTTPServer café ÉCOLE нещо 漢字 かな 한글 ไทย".split(),
    *"'s 'RE isn't 7 12 2024 1234567 ٣ ²".split(),
    *".,!?/$+<=`~_(…。☺🦙",
    *[" "] * 12,
    *("  ", "     ", "\n", "\n\n", "\r\n", "\t"),
]
WIDE_SPACES = ["\u00a0", "\u3000"]  # with Phi-3 and DeepSeek, llama.cpp departs from the model's tokenizer at these
# Where llama.cpp only approximates the model's own pattern, which Gorgon uses: the pieces that show it.
APPROXIMATED = {
    "afmoe": r"[\d²]",
    "superbpe": "٣",
    **dict.fromkeys(["cohere2moe", "tiny_aya"], r"[\dA-Z]"),
    **dict.fromkeys(["kimi-k2", "youtu"], "[A-Z]"),
}
SEPARATOR = "\n__ggml_vocab_test__\n"  # of the texts that llama.cpp tests itself with
NOT_EMBEDDABLE = {"afmoe", "cohere2moe", "exaone-moe", "kimi-k2", "superbpe", "tiny_aya"}


def random_text(seed, pieces=PIECES, count=40):
    return "".join(random.Random(seed).choices(pieces, k=count))


TEXTS = [random_text(seed, PIECES + WIDE_SPACES) for seed in range(100)]


def make(metadata, folder):
    folder.mkdir(exist_ok=True)
    for name, content in text_files(metadata, Path("model.gguf")).items():
        (folder / name).write_bytes(content)
    return Tokenizer(folder)


def keys(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def fingerprints(folder):
    (folder / "config.json").write_text("{}")
    return [Checkpoint("model", folder).tokenizer_fingerprint(added) for added in (False, True)]


@pytest.fixture(scope="module")
def unsplit():
    """A byte-level vocabulary whose merges cross every boundary, so that any wrong split changes the ids."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=1500, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(TEXTS, trainer)
    return json.loads(backend.to_str())["model"]


def byte_level(model, added=(), **fields):
    """The metadata that llama.cpp's converter would write, with `added` pairs of a token and its type."""
    tokens = [(token, NORMAL) for token in sorted(model["vocab"], key=model["vocab"].get)] + list(added)
    return keys(
        **{"model": "gpt2", "pre": "gpt-2", **fields},
        tokens=[token for token, _ in tokens],
        token_type=np.array([kind for _, kind in tokens], np.int32),
        merges=[" ".join(merge) for merge in model["merges"]],
    )


def test_byte_level_equals_the_original(unsplit, tmp_path):
    original = tokenizers.Tokenizer.from_str(json.dumps({"model": unsplit}))
    original.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    original.add_special_tokens(["<|im_end|>"])
    original.add_tokens(["<think>"])
    (tmp_path / "original").mkdir()
    original.save(str(tmp_path / "original" / "tokenizer.json"))
    added = [("<|im_end|>", CONTROL), ("<think>", USER_DEFINED), ("[PAD1502]", UNUSED)]
    ours = make(byte_level(unsplit, added), tmp_path / "ours")
    for text in TEXTS:
        ids = ours.encode(f"<think>{text}<|im_end|>")
        assert ids == original.encode(f"<think>{text}<|im_end|>").ids
        assert ours.decode(ids) == f"<think>{text}"
    assert fingerprints(tmp_path / "ours") == fingerprints(tmp_path / "original")


@pytest.mark.parametrize("space_prefix", [True, False])
def test_sentencepiece_equals_the_original(tmp_path, space_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        add_dummy_prefix=space_prefix,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(original))
    kinds = [UNKNOWN, CONTROL, CONTROL, *(BYTE if original.is_byte(i) else NORMAL for i in ids[3:])]
    metadata = keys(
        model="llama",
        tokens=[original.id_to_piece(i) for i in ids],
        scores=np.array([original.get_score(i) for i in ids], np.float32),
        token_type=np.array(kinds, np.int32),
        add_space_prefix=space_prefix,
    )
    ours = make(metadata, tmp_path)
    for text in [*TEXTS, "", "unseen: ß Ω"]:
        assert ours.encode(text) == original.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text
    export_text(tmp_path, tmp_path, check=False)


def test_runs_of_spaces_are_spelled_as_in_gemmas_own_vocabulary(tmp_path):
    tokens = {"<unk>": UNKNOWN, "<s>": CONTROL, "</s>": CONTROL, "  ": USER_DEFINED, "▁": NORMAL, "a": NORMAL}
    fields = {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}
    ours = make(keys(model="llama", tokens=list(tokens), token_type=list(tokens.values()), **fields), tmp_path)
    assert ours.encode("a   a") == [5, 3, 4, 5, 2]
    assert ours.decode([5, 3, 4, 5]) == "a   a"
    assert json.loads(ours.to_json())["model"]["vocab"]["▁▁"] == 3


@pytest.mark.parametrize(
    ("tokens", "ending"),
    [
        ("<|im_end|> <|eom_id|> <|fim_prefix|> <|fim_pad|> <|other|>", "<|im_end|> <|eom_id|> <|fim_pad|>"),
        ("<|end|> <|user|>", "<|end|>"),
        ("<|end|> <|return|> <|call|>", "<|return|> <|call|>"),
        ("</s> <turn|> <|tool_response>", "<turn|> <|tool_response>"),
    ],
)
def test_tokens_that_end_generation_are_known_by_their_text(unsplit, tmp_path, tokens, ending):
    metadata = byte_level(unsplit, [(token, USER_DEFINED) for token in tokens.split()], eos_token_id=5, eot_token_id=6)
    ids = {metadata["tokenizer.ggml.tokens"].index(token) for token in ending.split()}
    assert make(metadata, tmp_path).stop_ids == {5, 6, *ids}


def test_templates_and_generation_defaults(unsplit, tmp_path):
    metadata = byte_level(unsplit, [("<bos>", CONTROL)], bos_token_id=1500, suppress_tokens=np.array([9, 10**6]))
    metadata["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}"
    sampling = {"temp": float(np.float32(0.7)), "top_k": 20, "penalty_repeat": 1.5}
    metadata |= {f"general.sampling.{name}": value for name, value in sampling.items()}
    chat = [{"role": "user", "content": "Hi"}]
    ours = make(metadata, tmp_path / "one")
    assert ours.render_chat(chat, tools=[]) == "<bos>Hi"
    assert ours.generation_defaults == {"temperature": 0.7, "top_k": 20, "repetition_penalty": 1.5}
    assert ours.generation.suppressed_ids(10**7) == [9]
    metadata |= {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    ours = make(metadata, tmp_path / "several")
    assert (ours.render_chat(chat), ours.render_chat(chat, tools=[])) == ("<bos>Hi", "tools")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"pre": "llama-9"}, r"pre-tokenizer 'llama-9' \(tokenizer\.ggml\.pre\)"),
        ({"model": "bert"}, r"tokenizer model 'bert'"),
        ({"model": "none"}, "holds no tokenizer"),
        ({"tokens": ["a", "b", "a"]}, "'a' is listed twice"),
        ({"tokens": ["\udcff"]}, "not valid UTF-8"),
        ({"token_type": np.array([1])}, "has 1 entries for 1500 tokens"),
    ],
)
def test_refusals_name_the_file_and_the_cause(unsplit, tmp_path, change, message):
    with pytest.raises(GorgonError, match=rf"model\.gguf .*{message}"):
        make(byte_level(unsplit) | keys(**change), tmp_path)


def test_a_file_without_a_pre_tokenizer_loads_with_a_note(unsplit, tmp_path, caplog):
    assert make(byte_level(unsplit, pre=""), tmp_path).encode("Hello")
    assert "tokenizer.ggml.pre" in caplog.text


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_any_value_of_any_key_loads_or_is_refused(tmp_path, model):
    sound = keys(model=model, pre="qwen2", tokens=["<unk>", "<s>", "a", "b", "ab", "<x>"], merges=["a b"])
    sound |= keys(token_type=np.array([2, 3, 1, 1, 1, 4]), scores=np.zeros(6, np.float32), add_bos_token=True)
    others = keys(bos_token_id=1, eos_token_id=1, unknown_token_id=0, suppress_tokens=[], add_space_prefix=True)
    values = ["", "x", -1, 5, 2**40, float("nan"), True, [], ["a"], [" "], np.full(6, 5), np.full(6, 3), np.ones(7)]
    for key in [*sound, *others, "general.name", "general.sampling.temp", "general.sampling.top_k"]:
        for value in values:
            try:
                make({**sound, key: value}, tmp_path).encode("ab ☺<x>")
            except GorgonError as error:
                assert str(error).startswith("model.gguf"), (key, value)


@pytest.mark.slow
def test_which_pre_tokenizers_the_embedded_runtime_takes(unsplit, tmp_path):
    refused = set()
    for splits in set(SPLITS.values()):
        names = {name for name in SPLITS if SPLITS[name] == splits}
        make(byte_level(unsplit, pre=min(names)), tmp_path)
        try:
            export_text(tmp_path, tmp_path, check=False)
        except GorgonError:
            refused |= names
    assert refused == NOT_EMBEDDABLE


def run_llama_cpp(llama_cpp, path, text):
    """Returns llama.cpp's ids for the text, and those that end generation."""
    command = [llama_cpp.program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--no-escape", "-v"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    return json.loads(result.stdout), set(map(int, re.findall(rb"EOG token += (\d+)", result.stderr)))


@pytest.mark.slow
def test_the_real_vocabularies_of_llama_cpp(llama_cpp, tmp_path):
    paths = [path for path in (llama_cpp.source / "models").glob("ggml-vocab-*.gguf") if "bert" not in path.name]
    assert len(paths) >= 17
    for path in paths:
        ours = make(read_header(path).metadata, tmp_path / path.stem)
        if (inputs := Path(f"{path}.inp")).exists():
            texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
            for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
                assert ours.encode_rendered(text) == list(map(int, line.split())), (path.name, text)
        added = list(ours.added_tokens.values())
        text = random_text(0, [*PIECES, *added[:10], *added[-10:]], count=3000)
        assert (ours.encode(text), ours.stop_ids) == run_llama_cpp(llama_cpp, path, text), path.name


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "phi-3", "qwen2", "qwen35", "gemma-4", "gpt-2", "starcoder"]
)
def test_real_vocabularies_run_in_the_embedded_runtime(llama_cpp, tmp_path, name):
    make(read_header(llama_cpp.source / "models" / f"ggml-vocab-{name}.gguf").metadata, tmp_path)
    export_text(tmp_path, tmp_path, check=True)  # raises unless the C code gives Python's ids and text


@pytest.mark.slow
def test_every_pre_tokenizer_splits_as_in_llama_cpp(llama_cpp, unsplit, tmp_path):
    known = re.findall(r'tokenizer_pre == "([^"]+)"', (llama_cpp.source / "src" / "llama-vocab.cpp").read_text())
    assert set(known) - SPLITS.keys() == {"whitespace"}  # of an embedding model
    different = []
    for name in (name for name in SPLITS if SPLITS[name].byte_level):
        metadata = byte_level(unsplit, [("<bos>", CONTROL)], pre=name, bos_token_id=1500)
        writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "llama")
        for key, value in metadata.items():
            add = {str: writer.add_string, int: writer.add_uint32}.get(type(value), writer.add_array)
            add(key, value.tolist() if isinstance(value, np.ndarray) else value)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        pieces = [piece for piece in PIECES if name not in APPROXIMATED or not re.search(APPROXIMATED[name], piece)]
        if r"\p{Lu}" in "".join(SPLITS[name].patterns):  # llama.cpp tells upper from lower case only in ASCII
            pieces = [piece for piece in pieces if piece.isascii()]
        text = random_text(0, pieces, count=3000)
        if make(metadata, tmp_path).encode(text) != run_llama_cpp(llama_cpp, tmp_path / "vocabulary.gguf", text)[0]:
            different.append(name)
    assert not different


@pytest.mark.slow
def test_smollm2_reads_text_as_its_checkpoint_does(llama_cpp, real_model, tmp_path):
    ours = make(read_header(llama_cpp.gguf(real_model, "Q8_0")).metadata, tmp_path)
    checkpoint = Checkpoint.open(real_model, weights=False)
    # AutoTokenizer's class for it leaves out the step of tokenizer.json that splits digits.
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(checkpoint.folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        chat = [{"role": "user", "content": text}]
        assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert fingerprints(tmp_path) == [checkpoint.tokenizer_fingerprint(added) for added in (False, True)]
    export_text(tmp_path, tmp_path, check=True)
