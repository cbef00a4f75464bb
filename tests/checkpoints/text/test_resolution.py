"""Whatever AutoTokenizer makes of a folder, Gorgon makes too."""

import io
import json
import os
import random
import shutil
import subprocess
import sys

import pytest
import sentencepiece
import tokenizers
from transformers import AutoTokenizer

from gorgon import Engine, GorgonError
from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.checkpoints.text import text_sources
from gorgon.packaging.apps.text_export.native import NativeText
from gorgon.packaging.text_export import export_text
from gorgon.runtime.text.tokenizer import Tokenizer
from tests.support.hub import mock_hub

WORDS = "Hello world the quick brown fox jumps over lazy dog 12 2024 café isn't".split()
CORPUS = [" ".join(random.Random(seed).choices(WORDS, k=12)) for seed in range(100)]
TEXTS = ["", "Hello world", "  the\n\n12 dogs", "cafe\u0301 ☺ 漢", "<s>the</s> fox<tool> dog<|endoftext|>Hello<pad>"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
CHAT = [{"role": "user", "content": "Hello fox"}, {"role": "assistant", "content": " the dog"}]
TOOLS = [{"type": "function", "function": {"name": "fox"}}]


@pytest.fixture(scope="module")
def vocabularies(tmp_path_factory):
    """The content of each kind of vocabulary file, by a name for that kind."""
    folder = tmp_path_factory.mktemp("vocabularies")
    byte_level = tokenizers.ByteLevelBPETokenizer()
    byte_level.train_from_iterator(CORPUS, vocab_size=320, special_tokens=["<|endoftext|>"], show_progress=False)
    byte_level.save_model(str(folder))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=330,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    sentence_files = {"tokenizer.model": model.getvalue()}
    converted = AutoTokenizer.from_pretrained(write(folder / "llama", "llama", sentence_files))
    return {
        "merges": {name: (folder / name).read_bytes() for name in ("vocab.json", "merges.txt")},
        "sentencepiece": sentence_files,
        "byte json": {"tokenizer.json": byte_level.to_str()},
        "sentence json": {"tokenizer.json": converted.backend_tokenizer.to_str()},
    }


def write(folder, model_type, files):
    for name, content in {"config.json": {"model_type": model_type}, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps(content) if isinstance(content, dict) else content
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def load(folder):
    checkpoint = Checkpoint.open(folder, weights=False)
    checkpoint.check_text()
    return Tokenizer(checkpoint.text_folder)


def configured(**fields):
    return {"tokenizer_config.json": fields}


FOLDERS = {
    "vocab.json and merges.txt": ("gpt2", "merges", {}),
    "the same for Qwen": ("qwen2", "merges", {}),
    "a prefix space": ("gpt2", "merges", configured(add_prefix_space=True, add_bos_token=True)),
    "tokenizer.model": ("llama", "sentencepiece", {}),
    "the same for Mistral": ("mistral", "sentencepiece", configured(tokenizer_class="LlamaTokenizer")),
    "the same for Phi-3": ("phi3", "sentencepiece", configured(tokenizer_class="LlamaTokenizer")),
    "the same for Gemma": ("gemma2", "sentencepiece", {}),
    "BOS and EOS": ("llama", "sentencepiece", configured(add_bos_token=True, add_eos_token=True)),
    "legacy": ("llama", "sentence json", configured(tokenizer_class="LlamaTokenizer", legacy=True)),
    "not legacy": ("llama", "sentence json", configured(tokenizer_class="LlamaTokenizer", legacy=False)),
    "added_tokens.json": ("llama", "sentencepiece", {"added_tokens.json": {"<pad>": 331, "<tool>": 330}}),
    "the same beside tokenizer.json": ("gpt2", "byte json", {"added_tokens.json": {"<tool>": 320}}),
    "special_tokens_map.json": (
        "gpt2",
        "byte json",
        {"special_tokens_map.json": {"bos_token": "<s>", "additional_special_tokens": ["<tool>"]}},
    ),
    "a class's own pipeline": ("qwen2", "byte json", configured(tokenizer_class="Qwen2Tokenizer")),
    "a named token beyond the vocabulary": ("gpt2", "byte json", configured(pad_token="<pad>", eos_token="</s>")),
    "an unknown family": ("plugin", "byte json", configured(tokenizer_class="GPT2Tokenizer")),
    "additional templates": (
        "gpt2",
        "byte json",
        {"additional_chat_templates/tool_use.jinja": "{{ tools | tojson }}" + TEMPLATE},
    ),
}


@pytest.mark.parametrize("case", FOLDERS)
def test_the_same_ids_and_prompt_as_transformers(vocabularies, tmp_path, case):
    model_type, kind, files = FOLDERS[case]
    folder = write(tmp_path, model_type, {**vocabularies[kind], "chat_template.jinja": TEMPLATE, **files})
    ours, theirs = load(folder), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True)["input_ids"]
        assert ours.encode_chat(CHAT, tools=tools) == expected
    assert theirs.eos_token_id is None or theirs.eos_token_id in ours.stop_ids


@pytest.mark.extended
def test_real_tokenizers(real_model):
    for model in (real_model, "openai-community/gpt2"):
        ours, theirs = load(model), AutoTokenizer.from_pretrained(Checkpoint.open(model, weights=False).folder)
        assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]


def test_a_model_with_only_vocab_and_merges_runs(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer", **names}))
    with Engine(folder, "f32", "off") as engine, Engine(tiny_folder, "f32", "off") as usual:
        assert engine.generate(CHAT, max_tokens=8).token_ids == usual.generate(CHAT, max_tokens=8).token_ids


def test_the_exporter_reads_a_checkpoint_as_the_engine_does(vocabularies, tmp_path):
    folder = write(tmp_path, "llama", vocabularies["sentencepiece"])
    native = NativeText(export_text(folder, folder).read_bytes())
    assert [native.encode(text) for text in TEXTS] == AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]


def test_a_class_that_would_lose_text_gives_way_to_tokenizer_json(vocabularies, tmp_path):
    folder = write(tmp_path, "llama", vocabularies["byte json"])
    expected = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(CORPUS[0]).ids
    assert load(folder).encode(CORPUS[0]) == expected


def test_a_models_code_is_never_run(vocabularies, tmp_path):
    code = {"custom.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    settings = configured(tokenizer_class="Custom", auto_map={"AutoTokenizer": ["custom.Custom", None]})
    folder = write(tmp_path / "json", "plugin", {**vocabularies["byte json"], **code, **settings})
    assert load(folder).decode(load(folder).encode("the fox")) == "the fox"
    with pytest.raises(GorgonError, match="custom code"):
        load(write(tmp_path / "older", "plugin", {**vocabularies["merges"], **code, **settings}))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(vocabularies, tmp_path, encoding):
    files = {**vocabularies["merges"], "chat_template.jinja": TEMPLATE + "\n\n", **configured(eos_token="</s>")}
    expected = load(write(tmp_path, "gpt2", files)).encode_chat(CHAT)
    for path in tmp_path.iterdir():
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert load(tmp_path).encode_chat(CHAT) == expected


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, r"tokenizer\.json is missing, and so are vocab\.json and tokenizer\.model"),
        ({"tokenizer.json": "{"}, r"model.tokenizer\.json, line 1: not valid JSON"),
        ({"tokenizer.json": "{}"}, r"tokenizer of model from tokenizer\.json"),
        ({"vocab.json": {"a": 0}}, r"tokenizer of model from vocab\.json"),
        ({"tokenizer.model": b"\xff\x00"}, r"tokenizer of model from tokenizer\.model"),
        ({"tokenizer.model": "version https://git-lfs.github.com/spec/v1"}, "Git LFS pointer"),
        ({"vocab.txt": "a\nb"}, "finds no vocabulary"),
    ],
)
def test_an_unusable_tokenizer_is_refused_in_one_line(tmp_path, files, message):
    with pytest.raises(GorgonError, match=message) as error:
        load(write(tmp_path / "model", "gpt2", files))
    assert "\n" not in str(error.value)


def test_it_is_refused_before_the_weights_are_downloaded(tiny_folder, tmp_path, monkeypatch):
    files = {name: (tiny_folder / name).read_bytes() for name in ("config.json", "model.safetensors")}
    repos = {"org/none": files, "org/bad": {**files, "tokenizer.json": "{}"}}
    with mock_hub(repos, tmp_path, monkeypatch):
        for repo in repos:
            with pytest.raises(GorgonError, match=r"tokenizer\.json"):
                Engine(repo)
    assert list(tmp_path.rglob("config.json"))
    assert not list(tmp_path.rglob("model.safetensors"))


def test_older_files_are_downloaded(vocabularies, tmp_path, monkeypatch):
    files = {**vocabularies["merges"], "config.json": '{"model_type": "gpt2"}', "model.safetensors": "unused"}
    with mock_hub({"org/old": {**files, "additional_chat_templates/short.jinja": "fox"}}, tmp_path, monkeypatch):
        assert load("org/old").render_chat(CHAT, chat_template="short") == "fox"


def test_older_vocabularies_are_not_needed_beside_tokenizer_json():
    names = ["README.md", "merges.txt", "onnx/vocab.json", "original/tokenizer.model", "vocab.json"]
    assert text_sources(names) == ["merges.txt", "vocab.json"]
    assert text_sources([*names, "tokenizer.json"]) == ["tokenizer.json"]


def test_an_entry_follows_the_content_that_matters(vocabularies, tmp_path):
    def entry(name, template=TEMPLATE, **config):
        files = {**vocabularies["merges"], "chat_template.jinja": template}
        folder = write(tmp_path / name, "gpt2", {**files, "config.json": {"model_type": "gpt2", **config}})
        return Checkpoint.open(folder, weights=False).text_folder

    assert entry("a") == entry("b", n_layer=3)
    assert len({entry("a"), entry("a", template="edited"), entry("a", eos_token_id=7)}) == 3
    assert 7 in Tokenizer(entry("a", text_config={"eos_token_id": 7})).stop_ids


def test_a_fingerprint_is_that_of_the_checkpoints_own_file(vocabularies, tmp_path):
    """Stored heads hold it, so the tokens that transformers adds must not change it."""
    bare = write(tmp_path / "bare", "gpt2", vocabularies["byte json"])
    padded = write(tmp_path / "padded", "gpt2", {**vocabularies["byte json"], **configured(pad_token="<pad>")})
    older = write(tmp_path / "older", "gpt2", vocabularies["merges"])
    assert (
        len({Checkpoint.open(folder, weights=False).tokenizer_fingerprint() for folder in (bare, padded, older)}) == 1
    )


@pytest.mark.parametrize("policy", ["OFF", "READONLY"])
def test_a_policy_that_forbids_writing(vocabularies, tmp_path, monkeypatch, policy):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("GORGON_JIT_POLICY", policy)
    tokenizer = load(write(tmp_path / "model", "gpt2", vocabularies["merges"]))
    assert tokenizer.decode(tokenizer.encode("the fox")) == "the fox"
    assert not (tmp_path / "home").exists()


def test_a_loaded_tokenizer_outlives_its_entry(vocabularies, tmp_path, monkeypatch):
    monkeypatch.setenv("GORGON_HOME", str(tmp_path / "home"))
    files = {"chat_template.jinja": "fox", "config.json": {"model_type": "gpt2", "eos_token_id": 7}}
    tokenizer = load(write(tmp_path / "model", "gpt2", {**vocabularies["merges"], **files}))
    shutil.rmtree(tmp_path / "home")
    assert tokenizer.render_chat(CHAT) == "fox"
    assert 7 in tokenizer.stop_ids


def test_transformers_runs_once_and_in_another_process(vocabularies, tmp_path):
    folder = write(tmp_path / "model", "llama", vocabularies["sentencepiece"])
    script = (
        "import sys; from gorgon.checkpoints.checkpoint import Checkpoint;"
        "from gorgon.runtime.text.tokenizer import Tokenizer;"
        "print(Tokenizer(Checkpoint.open(sys.argv[1], weights=False).text_folder).encode('the fox'));"
        "assert 'transformers' not in sys.modules"
    )
    environment = {**os.environ, "GORGON_HOME": str(tmp_path / "home")}
    for prelude in ("", "import sys; sys.executable = 'no child process can start';"):
        command = [sys.executable, "-c", prelude + script, folder]
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert not result.stderr
        assert json.loads(result.stdout) == AutoTokenizer.from_pretrained(folder).encode("the fox")
