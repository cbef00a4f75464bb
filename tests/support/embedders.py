"""Tiny embedders and rerankers, with sentence-transformers' files in the form that published models have."""

import json
import shutil
import string

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from gorgon import Engine
from tests.support.families.case import SIZES, Case

CONTEXT = 90  # tokens, of which each character makes about one
TEXTS = ["the Cat sat", "", "a", "Crème brûlée, 2 of them! 日本", "what [SEP] is </s> this?", "long " * 15]
QUERY = "Where is the cat?"

# No size is a multiple of a vector, a panel or a quantisation group.
_ENCODER = {
    "vocab_size": 267,
    "hidden_size": 42,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "layer_norm_eps": 0.01,
}
_BERT = {**_ENCODER, "max_position_embeddings": CONTEXT, "type_vocab_size": 3}
_ROBERTA = {**_ENCODER, "max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "pad_token_id": 1}
_QWEN3 = {**SIZES, "num_hidden_layers": 2, "tie_word_embeddings": False}
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation
_ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_MODULES = "sentence_transformers.models."
RERANK_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>Relevant? {% endif %}"
)


def _numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def _replace_tokenizer(folder, tokenizer):
    (folder / "chat_template.jinja").unlink()
    tokenizer.save_pretrained(folder)


def _as_published_by_google(folder):
    """A cased WordPiece, and TensorFlow's names for the norms."""
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS)]
    _replace_tokenizer(folder, transformers.BertTokenizer(vocab=_numbered(tokens), do_lower_case=False))
    path = folder / "model.safetensors"
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(renamed, path, {"format": "pt"})


def _with_byte_pairs(folder):

    vocabulary = _numbered([*_ROBERTA_SPECIALS, *sorted(ByteLevel.alphabet()), "th"])
    _replace_tokenizer(folder, transformers.RobertaTokenizer(vocab=vocabulary, merges=[("t", "h")]))


def _with_unigrams(folder):
    pieces = [*_ROBERTA_SPECIALS, "▁", "▁the", *_CHARACTERS]
    vocabulary = [(piece, -1.0 - index / 100) for index, piece in enumerate(pieces)]
    _replace_tokenizer(folder, transformers.XLMRobertaTokenizer(vocab=vocabulary))


def _with_closing_token(folder):
    """Qwen3-Embedding's tokenizer ends each text with the token that is pooled."""
    names = {"add_eos_token": True, "pad_token": "</s>", "chat_template": RERANK_TEMPLATE}
    transformers.PreTrainedTokenizerFast.from_pretrained(folder, **names).save_pretrained(folder)


_CLASSIFIER = AutoModelForSequenceClassification
BERT = Case("bert", {**_BERT, "hidden_act": "gelu_new"}, auto_class=AutoModel, rewrite=_as_published_by_google)
BERT_RERANKER = Case("bert", {**_BERT, "num_labels": 1}, "reranker", rewrite=BERT.rewrite, auto_class=_CLASSIFIER)
ROBERTA = Case("roberta", _ROBERTA, auto_class=AutoModel, rewrite=_with_byte_pairs)
XLMR_RERANKER = Case("xlm-roberta", {**_ROBERTA, "num_labels": 1}, rewrite=_with_unigrams, auto_class=_CLASSIFIER)
ENCODER_CASES = [BERT, BERT_RERANKER, ROBERTA, XLMR_RERANKER]

QWEN3 = Case("qwen3", _QWEN3, "embedder", auto_class=AutoModel, rewrite=_with_closing_token)
QWEN3_JUDGE = Case("qwen3", _QWEN3, "judge", auto_class=AutoModelForCausalLM, rewrite=_with_closing_token)
QWEN3_CLASSIFIER = Case(
    "qwen3", {**_QWEN3, "num_labels": 1, "pad_token_id": 1}, "score", rewrite=QWEN3.rewrite, auto_class=_CLASSIFIER
)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def pooling(*flags, **fields):
    return "Pooling", {"word_embedding_dimension": 42, **{f"pooling_mode_{flag}": True for flag in flags}, **fields}


def dense(inputs, outputs, activation="activation.Tanh", bias=True):
    function = f"torch.nn.modules.{activation}"
    return "Dense", {"in_features": inputs, "out_features": outputs, "bias": bias, "activation_function": function}


NORMALIZE = "Normalize", None


def with_modules(source, folder, *modules, transformer=None, **settings):
    """Copies a checkpoint, and adds modules, each a class's name and its config. `settings` are the whole model's."""
    shutil.copytree(source, folder)
    listed = [{"idx": 0, "name": "0", "path": "", "type": f"{_MODULES}Transformer"}]
    for index, (kind, config) in enumerate(modules, 1):
        path = f"{index}_{kind}"
        prefix = "sentence_transformers.cross_encoder.modules." if kind == "LogitScore" else _MODULES
        listed.append({"idx": index, "name": str(index), "path": path, "type": prefix + kind})
        if config is not None:
            write_json(folder / path / "config.json", config)
        if kind == "Dense":
            torch.manual_seed(index)
            layer = torch.nn.Linear(config["in_features"], config["out_features"], config["bias"])
            save_file(layer.state_dict(prefix="linear."), folder / path / "model.safetensors")
    write_json(folder / "modules.json", listed)
    write_json(folder / "sentence_bert_config.json", transformer or {})
    write_json(folder / "config_sentence_transformers.json", settings)
    return folder


def load(folder, **options):
    return Engine(folder, "f32", threads=1, **options)


@pytest.fixture(scope="session")
def embedder_folder(saved, tmp_path_factory):
    """Like most published embedders: the mean, normalised, with a prompt for queries."""
    folder = tmp_path_factory.mktemp("embedders") / "embedder"
    return with_modules(saved(BERT)[1], folder, pooling("mean_tokens"), NORMALIZE, prompts={"query": "query: "})


@pytest.fixture(scope="session")
def embedder(embedder_folder):
    with load(embedder_folder) as engine:
        yield engine


@pytest.fixture(scope="session")
def reranker(saved):
    with load(saved(BERT_RERANKER)[1]) as engine:
        yield engine
