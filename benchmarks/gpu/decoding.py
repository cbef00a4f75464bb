"""Two real models' shapes at batch 1, beside llama.cpp: decoding, prefill, and the cost of a step by its rows."""

import random
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.gpu import llama_bench
from benchmarks.gpu.common import alternate, compile_library, copy_bandwidth, lay_out, random_engine, ratio
from gorgon import Engine
from gorgon.runtime.tensors import tensor_bytes

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "tie_word_embeddings": False,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": False,
}
MODELS = {
    "8B-q4": (LLAMA_8B, "q4"),
    "8B-q8": (LLAMA_8B, "q8"),
    "8B-f16": (LLAMA_8B, "f16"),
    "30B-A3B-q4": (QWEN3_30B_A3B, "q4"),
}
SHALLOW = 128  # tokens in the context
DEEP = 8192
DECODE = 128
PREFILL = 2048
ROWS = (1, 4, 8, 16, 32, 64)
ROUNDS = 3
REPEATS = 3  # within each side's turn, since llama-bench takes seconds to start
MEMORY = 25 * 10**9


def compile_libraries(folder: Path, target: str) -> None:
    for name, (config, quantization) in MODELS.items():
        compile_library(folder / name, config, quantization, target)


def prompt(engine: Engine, length: int) -> list[int]:
    """Returns fresh tokens, so that the prefix cache never helps."""
    return random.choices(range(engine.manifest.vocabulary), k=length)


def decode_speed(engine: Engine, depth: int) -> float:
    return engine.generate(prompt(engine, depth), max_tokens=DECODE + 1, ignore_eos=True).tokens_per_second


def prefill_speed(engine: Engine) -> float:
    return PREFILL / engine.generate(prompt(engine, PREFILL), max_tokens=1).prefill_seconds


def verify_seconds(engine: Engine, rows: int) -> float:
    """Times a binary tree with logits at every node. That overwrites pages, so the engine can give no text after it."""
    library = engine.internals.library
    library.state.page_table[0, :4] = range(4)
    library.state.row_price[:] = 0
    library.state.batch_hints[0, : rows - 1] = [(node + 5, node // 2) for node in range(rows - 1)] or 0
    lay_out(library, 1, start=SHALLOW, chain=1, budget=rows - 1, hint_count=rows - 1)
    assert library.state.row_count[0] == library.state.output_count[0] == rows
    return median(library.call("verify", 1)() for _ in range(5))


def streamed_bytes(engine: Engine, config: dict[str, Any]) -> float:
    """Returns the weights that a step of one row reads: no embedding, and only the chosen experts."""
    active_share = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
    weights = [each for each in engine.manifest.tensors if each.role == "weight" and "embed_tokens" not in each.name]
    return sum(tensor_bytes(each) * (active_share if "experts" in each.name else 1) for each in weights)


def our_speeds(engine: Engine) -> list[float]:
    tasks = [partial(prefill_speed, engine), *(partial(decode_speed, engine, depth) for depth in (SHALLOW, DEEP))]
    return [median(task() for _ in range(REPEATS)) for task in tasks]


def their_speeds(path: Path) -> list[float]:
    """Prefill gets the faster of llama.cpp's default micro-batch and one that holds the whole prompt."""
    prefills = llama_bench.speeds(path, "-r", REPEATS, "-p", PREFILL, "-n", 0, "-ub", f"512,{PREFILL}")
    decodes = llama_bench.speeds(path, "-r", REPEATS, "-p", 0, "-n", DECODE, "-d", f"{SHALLOW},{DEEP}")
    return [max(prefills), *decodes]


def measure(library: Path, config: dict[str, Any], quantization: str) -> None:
    with (
        tempfile.TemporaryDirectory() as temporary,
        random_engine(library, context_window_size=DEEP + 2 * DECODE, max_memory=MEMORY) as engine,
    ):
        path = Path(temporary) / "random.gguf"
        llama_bench.write_random_gguf(path, config, quantization)
        turns = [(our_speeds(engine), their_speeds(path)) for _ in range(ROUNDS)]
        for index, task in enumerate((f"prefill of {PREFILL}", f"decode after {SHALLOW}", f"decode after {DEEP}")):
            ours = [own[index] for own, _ in turns]
            theirs = [other[index] for _, other in turns]
            print(
                f"  {task:18}{median(ours):9.1f} tokens/s, llama.cpp {median(theirs):9.1f}, {ratio(ours, theirs):.2f}x"
            )
        read = streamed_bytes(engine, config) * median(own[1] for own, _ in turns)
        print(f"  decoding reads the weights at {read / copy_bandwidth():.0%} of copy bandwidth")
        times = alternate({str(rows): partial(verify_seconds, engine, rows) for rows in ROWS}, ROUNDS * REPEATS)
        costs = ", ".join(f"{rows}: {ratio(seconds, times['1']):.2f}x" for rows, seconds in times.items())
        print(f"  verify takes {median(times['1']) * 1e3:.2f} ms for one row; {costs}")


def run(folder: Path) -> None:
    copy_bandwidth()
    for name, (config, quantization) in MODELS.items():
        print(name)
        measure(folder / name, config, quantization)
