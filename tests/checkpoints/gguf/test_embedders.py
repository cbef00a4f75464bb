"""Embedders and rerankers as llama.cpp's converter writes them, against the checkpoints that they came from."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from gorgon import Engine
from gorgon.errors import GorgonError
from tests.support.embedders import (
    BERT,
    BERT_RERANKER,
    NORMALIZE,
    QUERY,
    QWEN3,
    QWEN3_JUDGE,
    ROBERTA,
    TEXTS,
    XLMR_RERANKER,
    load,
    pooling,
    with_modules,
)
from tests.support.families.case import Case
from tests.support.gguf_converter import convert

pytestmark = pytest.mark.slow

_MULTILINGUAL = [*TEXTS[:5], "Ｆｕｌｌ  width\u00a0and ﬁ", "Поезд отправляется", " spaces \n around "]  # noqa: RUF001


def _with_real_vocabulary(folder):
    """The converter needs SentencePiece's own file, whose table of normalisations is part of what is tested."""
    for path in (*folder.glob("tokenizer*"), folder / "chat_template.jinja"):
        path.unlink()
    for name in ("tokenizer.json", "sentencepiece.bpe.model"):
        shutil.copy(hf_hub_download("FacebookAI/xlm-roberta-base", name), folder / name)


_XLMR = Case(
    "xlm-roberta",
    {**XLMR_RERANKER.config, "vocab_size": 250002, "bos_token_id": 0, "eos_token_id": 2},
    rewrite=_with_real_vocabulary,
    auto_class=XLMR_RERANKER.auto_class,
)
_BERT = Case("bert", {**BERT.config, "hidden_act": "gelu"}, rewrite=BERT.rewrite, auto_class=BERT.auto_class)


def _with_verdicts(folder):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.save_pretrained(folder)


_JUDGE = Case("qwen3", QWEN3_JUDGE.config, rewrite=_with_verdicts)


@pytest.fixture(scope="module")
def converted(llama_cpp, saved, tmp_path_factory):
    """Each checkpoint's folder and its GGUF, by name."""
    root = tmp_path_factory.mktemp("gguf-embedders")
    folders = {
        "bert": with_modules(saved(_BERT)[1], root / "bert", pooling("cls_token"), NORMALIZE),
        "roberta": with_modules(saved(ROBERTA)[1], root / "roberta", pooling("mean_tokens"), NORMALIZE),
        "qwen3": with_modules(saved(QWEN3)[1], root / "qwen3", pooling("lasttoken"), NORMALIZE),
        "xlm-roberta": saved(_XLMR)[1],
        "bert-reranker": saved(BERT_RERANKER)[1],
        "judge": shutil.copytree(saved(_JUDGE)[1], root / "qwen3-reranker"),  # the converter goes by this name
    }
    pairs = {name: (folder, root / f"{name}.gguf") for name, folder in folders.items()}
    convert(llama_cpp.source, [[folder, "--outfile", path, "--outtype", "f32"] for folder, path in pairs.values()])
    return pairs


@pytest.mark.parametrize("name", ["bert", "roberta", "qwen3"])
def test_embeddings_match_the_checkpoints(name, converted):
    folder, path = converted[name]
    with load(folder) as original, load(path) as engine:
        assert np.abs(engine.embed(TEXTS) - original.embed(TEXTS)).max() < 1e-5


def test_xlm_robertas_scores_match_transformers(converted, saved):
    folder, path = converted["xlm-roberta"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with load(path) as engine, torch.no_grad():
        pairs = tokenizer([QUERY] * len(_MULTILINGUAL), _MULTILINGUAL, padding=True, return_tensors="pt")
        expected = saved(_XLMR)[0](**pairs).logits[:, 0].numpy()
        assert np.abs(engine.rerank(QUERY, _MULTILINGUAL) - expected).max() < 1e-4


def test_a_decoders_score_is_its_logit_of_yes_over_no(converted, saved):
    folder, path = converted["judge"]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    yes, no = tokenizer.convert_tokens_to_ids(["yes", "no"])
    with load(path) as engine, torch.no_grad():
        [text] = engine.embedder("rerank").prepare_pairs(QUERY, ['a "cat" {query}']).texts
        assert f'<Query>: {QUERY}\n<Document>: a "cat" {{query}}<|im_end|>\n' in tokenizer.decode(text.ids)
        logits = saved(_JUDGE)[0](torch.tensor(text.ids[None])).logits[0, -1]
        assert abs(engine.rerank(QUERY, ['a "cat" {query}'])[0] - (logits[yes] - logits[no])) < 1e-4


def test_a_bert_reranker_without_its_pooler_is_refused(converted):
    with pytest.raises(GorgonError, match="lacks the pooler"):
        load(converted["bert-reranker"][1])


def test_real_weights_in_q8_0(llama_cpp):
    """Such a file has every matrix in 8 bits, so it is less exact than q8."""
    model = "sentence-transformers/all-MiniLM-L6-v2"
    with Engine(model, "f32") as original, Engine(llama_cpp.gguf(model, "q8")) as engine:
        assert (engine.embed(_MULTILINGUAL) * original.embed(_MULTILINGUAL)).sum(axis=1).min() >= 0.998
