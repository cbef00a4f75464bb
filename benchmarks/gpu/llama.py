"""Llama 3.1 8B's shape at batch 1: decode, steps by row count and prefill, beside transformers."""

import random
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
import transformers

from benchmarks.gpu.common import (
    alternate,
    compile_library,
    copy_bandwidth,
    lay_out,
    random_engine,
    ratio,
    torch_seconds,
)
from gorgon import Engine
from gorgon.evaluation.kernels import profile_kernels, render_profile
from gorgon.runtime.tensors import tensor_bytes

CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
QUANTIZATIONS = ("f16", "q8", "q4")
PROMPT, DECODE, PREFILL, DEEP, ROUNDS = 128, 64, 2048, 8192, 7
ROWS = (1, 4, 8, 16, 32, 64)


def compile_libraries(folder: Path, target: str) -> None:
    for quantization in QUANTIZATIONS:
        compile_library(folder / quantization, CONFIG, quantization, target)


def prompt(length: int) -> list[int]:
    """Fresh, so that the prefix cache never helps."""
    return random.choices(range(CONFIG["vocab_size"]), k=length)


def decode_seconds(engine: Engine, depth: int = PROMPT) -> float:
    return 1 / engine.generate(prompt(depth), max_tokens=DECODE + 1, ignore_eos=True).tokens_per_second


def prefill_seconds(engine: Engine) -> float:
    return engine.generate(prompt(PREFILL), max_tokens=1).prefill_seconds


def verify_seconds(engine: Engine, rows: int) -> float:
    """Of a binary tree with logits at every node. It overwrites pages, so the engine is of no use for text after."""
    library = engine.internals.library
    library.state.page_table[0, :4], library.state.row_price[:] = range(4), 0
    library.state.batch_hints[0, : rows - 1] = [(node + 5, node // 2) for node in range(rows - 1)] or 0
    lay_out(library, 1, start=PROMPT, chain=1, budget=rows - 1, hint_count=rows - 1)
    assert library.state.row_count[0] == library.state.output_count[0] == rows
    return median(library.call("verify", 1)() for _ in range(5))


class Peer:
    """transformers in float16 with SDPA. Decoding is compiled into CUDA graphs, and never waits for the host."""

    def __init__(self) -> None:
        config = transformers.AutoConfig.for_model(**CONFIG)
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float16, attn_implementation="sdpa"
            )
        self._model, self._cache = model.eval(), transformers.StaticCache(config, max_cache_len=PROMPT + DECODE)
        self._step = torch.compile(self._next, mode="reduce-overhead", fullgraph=True)

    def _next(self, tokens: torch.Tensor) -> torch.Tensor:
        return self._model(tokens, past_key_values=self._cache, logits_to_keep=1).logits.argmax(-1)

    @torch.no_grad()
    def decode_seconds(self) -> float:
        self._cache.reset()
        first = self._next(torch.tensor([prompt(PROMPT)], device="cuda"))

        def decode() -> None:
            token = first
            for _ in range(DECODE):
                token = self._step(token).clone()

        return torch_seconds(decode) / DECODE

    @torch.no_grad()
    def prefill_seconds(self) -> float:
        tokens = torch.tensor([prompt(PREFILL)], device="cuda")
        return torch_seconds(lambda: self._model(tokens, logits_to_keep=1).logits.argmax(-1))


def streamed_bytes(engine: Engine) -> int:
    """The weights that a step reads: all but the embedding."""
    return sum(tensor_bytes(t) for t in engine.manifest.tensors if t.role == "weight" and "embed_tokens" not in t.name)


def run(folder: Path) -> None:
    bandwidth, peer = copy_bandwidth(), Peer()
    with ExitStack() as stack:
        engines = {
            name: stack.enter_context(
                random_engine(folder / name, context_window_size=DEEP + 128, max_memory=size * 10**9)
            )
            for name, size in zip(QUANTIZATIONS, (20, 13, 9), strict=True)
        }
        sides = {name: lambda engine=engine: decode_seconds(engine) for name, engine in engines.items()}
        times = alternate({**sides, "transformers": peer.decode_seconds}, ROUNDS)
        print(f"decode after {PROMPT} tokens: transformers {1 / median(times['transformers']):.1f} tokens/s")
        for name, engine in engines.items():
            seconds = median(times[name])
            gains = ", ".join(f"{ratio(times[other], times[name]):.2f}x {other}" for other in ("transformers", "f16"))
            print(
                f"  {name:4}{1 / seconds:6.1f} tokens/s, {gains}, "
                f"{streamed_bytes(engine) / seconds / bandwidth:.0%} of copy bandwidth; "
                f"after {DEEP}: {1 / median(decode_seconds(engine, DEEP) for _ in range(3)):.1f} tokens/s"
            )
        sides = {name: lambda engine=engine: prefill_seconds(engine) for name, engine in engines.items()}
        times = alternate({**sides, "transformers": peer.prefill_seconds}, ROUNDS)
        print(f"prefill of {PREFILL} tokens")
        for name, seconds in times.items():
            print(
                f"  {name:13}{median(seconds) * 1e3:6.1f} ms, {ratio(times['transformers'], seconds):.2f}x transformers"
            )
        print(render_profile(profile_kernels(engines["f16"], engines["f16"], PREFILL)))
        print("verify, by rows")
        for name, engine in engines.items():
            times = alternate({str(rows): lambda e=engine, rows=rows: verify_seconds(e, rows) for rows in ROWS}, ROUNDS)
            costs = ", ".join(f"{rows}: {ratio(seconds, times['1']):.2f}x" for rows, seconds in times.items())
            print(f"  {name:4}{median(times['1']) * 1e3:5.2f} ms; {costs}")
