"""The q8 K/V cache against f16: its KL, its memory, and its speed in a deep context."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.alternating import alternate, decode_speed, random_prompt
from benchmarks.page import Table
from benchmarks.settings import Settings
from gorgon import Engine
from gorgon.evaluation.agreement import Agreement
from gorgon.evaluation.prompts import read_prompts
from gorgon.runtime.scheduling.memory import Footprint

_DEPTH = 8000
_SCORED_TOKENS = 1024
_MEMORY = 6 * 2**30  # with a budget, the prefix cache keeps the context between rounds


def logits(settings: Settings, model: str, kv_cache: str) -> np.ndarray:
    """Of the second half of the longest prompt. Quantised weights would add the noise of their rounded inputs."""
    text = max((prompt.text or "" for prompt in read_prompts(settings.prompts)), key=len)
    with settings.engine(model, "f16", kv_cache=kv_cache) as engine:
        tokens = engine.tokenizer.encode(text)[:_SCORED_TOKENS]
        return engine.logits(tokens)[len(tokens) // 2 :]


def megabytes(engine: Engine) -> float:
    return Footprint.of(engine.manifest).sequence(_DEPTH) / 1e6


def row(measure: str, q8: float, f16: float, ratio: float | None = None) -> list[str]:
    return [measure, f"{f16:.1f}", f"{q8:.1f}", f"{ratio or q8 / f16:.2f}x"]


def tables(settings: Settings) -> Iterator[Table]:
    model = settings.models[0]
    agreement = Agreement.between(logits(settings, model, "q8"), logits(settings, model, "f16"))
    load = partial(settings.engine, model, "q4", max_memory=_MEMORY)
    with load(kv_cache="q8") as q8, load(kv_cache="f16") as f16:
        prompt = random_prompt(q8, _DEPTH)
        prefill = [_DEPTH / engine.generate(prompt, max_tokens=1).prefill_seconds for engine in (q8, f16)]
        decode = alternate(partial(decode_speed, q8, prompt), partial(decode_speed, f16, prompt), settings.rounds(3))
        rows = [
            row(f"decode at depth {_DEPTH:,}, tokens/s", *decode),
            row(f"prefill of {_DEPTH:,} tokens, tokens/s", *prefill),
            row(f"K/V of {_DEPTH:,} tokens, MB", megabytes(q8), megabytes(f16)),
            ["mean KL from f16", "", f"{agreement.mean_kl:.5f}", ""],
        ]
    yield Table("kv-cache", ("measure", "f16", "q8", "ratio"), rows)
