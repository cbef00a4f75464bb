"""Mamba-2 of the 130M shape, with random weights: speed against llama.cpp, multi-token updates, and draft memory."""

import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.alternating import VERSUS, plain_rows
from benchmarks.llama_cpp import FORMATS
from benchmarks.page import FIGURES, Table
from benchmarks.settings import Settings
from gorgon import Engine
from gorgon.home import gorgon_home
from gorgon.ops import selective_state_update
from gorgon.runtime.tensors import tensor_bytes

TOKENS = 8
LAYERS, HEADS, HEAD_SIZE, STATE_SIZE, VOCABULARY = 24, 24, 64, 128, 50288


def make_checkpoint(folder: Path) -> None:
    import torch
    from transformers import Mamba2Config, Mamba2ForCausalLM

    torch.manual_seed(0)
    sizes = {"num_heads": HEADS, "head_dim": HEAD_SIZE, "state_size": STATE_SIZE, "vocab_size": VOCABULARY}
    config = Mamba2Config(hidden_size=768, num_hidden_layers=LAYERS, n_groups=1, tie_word_embeddings=True, **sizes)
    Mamba2ForCausalLM(config).half().save_pretrained(folder)


def write_tokenizer(path: Path) -> None:
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{index}" for index in range(len(pieces), VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(path))


def update_seconds(threads: int, rounds: int) -> tuple[float, float]:
    """Of eight single-token updates and of one with eight tokens, for a layer whose state is not in the cache."""
    rng = np.random.default_rng(0)
    states = rng.standard_normal((LAYERS, 1, HEADS, HEAD_SIZE, STATE_SIZE), np.float32)
    x, dt, b, c = (
        rng.standard_normal((1, TOKENS, *shape), np.float32)
        for shape in ((HEADS, HEAD_SIZE), (HEADS,), (1, STATE_SIZE), (1, STATE_SIZE))
    )
    a = -rng.random(HEADS, np.float32)

    def seconds(run: int) -> float:
        started = time.perf_counter()
        for part in (slice(first, first + run) for first in range(0, TOKENS, run)):
            for state in states:
                inputs = x[:, part], dt[:, part], a, b[:, part], c[:, part]
                selective_state_update(state, *inputs, dt_softplus=True, threads=threads)
        return (time.perf_counter() - started) / LAYERS

    seconds(TOKENS)
    pairs = [(seconds(1), seconds(TOKENS)) for _ in range(4 * rounds)]
    return median(single for single, _ in pairs), median(whole for _, whole in pairs)


def draft_memory(engine: Engine) -> str:
    tensors = engine.manifest.tensors
    state = sum(tensor_bytes(spec) for spec in tensors if spec.role == "recurrent")
    row = sum(tensor_bytes(spec) for spec in tensors if spec.name.endswith(".journal")) / engine.manifest.limits.rows
    return f"{row / 1e6:.2f} MB, which is 1/{state / row:.0f} of a state"


def tables(settings: Settings) -> Iterator[Table]:
    folder = gorgon_home() / "peer" / "mamba2-130m-random"
    if not (folder / "model.safetensors").exists():
        make_checkpoint(folder)
    # The peer's converter refuses a tokenizer that it does not know, and has one of its own for a model with none.
    (folder / "tokenizer.json").unlink(missing_ok=True)
    ggufs = {quantization: settings.peer.gguf(str(folder), quantization) for quantization in FORMATS}
    write_tokenizer(folder / "tokenizer.json")

    rows = []
    for quantization, gguf in ggufs.items():
        with settings.engine(str(folder), quantization) as engine:
            rows += plain_rows(settings, engine, gguf, settings.rounds(3), "Mamba-2")
    yield Table("mamba", VERSUS, rows)
    single, whole = update_seconds(settings.threads, settings.rounds(3))
    figures = [
        ["memory for each draft token", draft_memory(engine)],
        [f"one layer's state update of {TOKENS} tokens, with Python's call overhead", f"{whole * 1e6:,.0f} µs"],
        [f"{TOKENS} updates of one token", f"{single * 1e6:,.0f} µs"],
    ]
    yield Table("mamba-drafts", FIGURES, figures)
