"""Embeddings of 256 texts of mixed lengths: `gorgon serve` against llama-server, with onnxruntime beside them."""

import base64
import itertools
import math
import random
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from statistics import median

import httpx
import numpy as np
import onnxruntime
import tokenizers
from huggingface_hub import hf_hub_download

from benchmarks.alternating import Versus
from benchmarks.llama_cpp import Server
from benchmarks.page import Table
from benchmarks.serving import gorgon_process
from benchmarks.settings import Settings

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
# By Gorgon's precision, the counterparts in llama.cpp and in onnxruntime.
_PRECISIONS = {"q8": ("Q8_0", "onnx/model_quantized.onnx"), "f16": ("f16", "onnx/model.onnx")}
_TEXTS = 256
_WORDS = (4, 180)  # from a query to a passage that nearly fills the model's 256 tokens
_TUNING_TEXTS = 64
_SLOTS = (1, 4, 16)
_ONNX_BATCHES = (1, 4, 16)
_LEAST_COSINE = 0.95  # between the engines, which shows that they do the same work

Embed = Callable[[list[str]], np.ndarray]


def mixed_texts() -> list[str]:
    """Returns runs of the licence's words, with log-uniform lengths."""
    words = (Path(__file__).parents[1] / "LICENSE").read_text(encoding="utf-8").split()
    chance = random.Random(0)
    lengths = [round(math.exp(chance.uniform(*map(math.log, _WORDS)))) for _ in range(_TEXTS)]
    starts = [chance.randrange(len(words) - length) for length in lengths]
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def over_http(url: str, texts: list[str]) -> np.ndarray:
    body = {"input": texts, "encoding_format": "base64"}
    data = httpx.post(f"{url}/v1/embeddings", json=body, timeout=600, trust_env=False).raise_for_status().json()["data"]
    return np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in data])


class Onnx:
    """Sorts the texts by length, so that a batch needs little padding."""

    def __init__(self, file: str, threads: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        self._session = onnxruntime.InferenceSession(hf_hub_download(_ONNX_MODEL, file), options)
        self._tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(_ONNX_MODEL, "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()

    def embed(self, batch_size: int, texts: list[str]) -> np.ndarray:
        encoded = [each.ids for each in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort([len(ids) for ids in encoded])
        sums = []
        for start in range(0, len(order), batch_size):
            batch = [encoded[index] for index in order[start : start + batch_size]]
            mask = np.arange(len(batch[-1])) < np.array([[len(ids)] for ids in batch])
            ids = np.zeros(mask.shape, np.int64)
            ids[mask] = np.concatenate(batch)
            inputs = {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
            sums.append((self._session.run(None, inputs)[0] * mask[..., None]).sum(axis=1))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def speed(embed: Embed, texts: list[str]) -> float:
    """Returns texts per second, after a pause in which the last engine's threads stop spinning."""
    time.sleep(0.2)
    began = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - began)


def warm_speed(embed: Embed, texts: list[str]) -> float:
    embed(texts[:8])
    return speed(embed, texts[:_TUNING_TEXTS])


def fastest_llama_server(settings: Settings, gguf: Path, texts: list[str]) -> AbstractContextManager[Server]:
    """Tries each number of slots in both attention modes."""

    def server(setting: tuple[int, str]) -> AbstractContextManager[Server]:
        slots, flash_attention = setting
        return settings.peer.server(gguf, "--embeddings", "-fa", flash_attention, "--cache-ram", 0, slots=slots)

    def trial(setting: tuple[int, str]) -> float:
        with server(setting) as running:
            return warm_speed(partial(over_http, running.url), texts)

    best = max(itertools.product(_SLOTS, ("on", "off")), key=trial)
    print(f"llama-server on {gguf.name} is fastest with -np {best[0]} -fa {best[1]}")
    return server(best)


def row(settings: Settings, precision: str, texts: list[str]) -> list[str]:
    format, onnx_file = _PRECISIONS[precision]
    onnx = Onnx(onnx_file, settings.threads)
    onnx_embed = max((partial(onnx.embed, size) for size in _ONNX_BATCHES), key=lambda each: warm_speed(each, texts))
    with (
        fastest_llama_server(settings, settings.peer.gguf(MODEL, format), texts) as peer,
        gorgon_process(MODEL, "--quantization", precision, "--threads", settings.threads) as (url, _),
    ):
        engines: list[Embed] = [partial(over_http, url), partial(over_http, peer.url), onnx_embed]
        ours, *others = (embed(texts) for embed in engines)
        if (least := min((ours * other).sum(axis=1).min() for other in others)) < _LEAST_COSINE:
            raise SystemExit(f"the engines' embeddings differ, with a cosine of {least:.3f}")
        rounds = [[speed(embed, texts) for embed in engines] for _ in range(settings.rounds(3))]
    llama = Versus.of([each[:2] for each in rounds])
    onnx_speed = median(each[2] for each in rounds)
    onnx_ratio = median(each[0] / each[2] for each in rounds)
    speeds = [f"{value:.0f}" for value in (llama.ours, llama.theirs, onnx_speed)]
    return [precision, *speeds, f"{llama.ratio:.2f}x", f"{onnx_ratio:.2f}x"]


def tables(settings: Settings) -> Iterator[Table]:
    texts = mixed_texts()
    columns = ("precision", "Gorgon", "llama.cpp", "onnxruntime", "over llama.cpp", "over onnxruntime")
    yield Table("embeddings", columns, [row(settings, precision, texts) for precision in _PRECISIONS])
