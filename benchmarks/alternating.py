"""Gorgon's side of llama-bench, and medians over alternating rounds."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.settings import Settings, short_name
from gorgon import Engine

PREFILL = 512
DECODE = 64
VERSUS = ("task", "model", "precision", "Gorgon", "llama.cpp", "ratio")  # the columns of the tables in the chart


class Versus(NamedTuple):
    ours: float
    theirs: float
    ratio: float

    @classmethod
    def of(cls, pairs: Sequence[Sequence[float]]) -> "Versus":
        """Takes both engines' speeds in each round. The ratio is the median of the rounds' ratios."""
        ours, theirs = map(median, zip(*pairs, strict=True))
        return cls(ours, theirs, median(mine / other for mine, other in pairs))

    def row(self, task: str, model: str, precision: str) -> list[str]:
        return [task, short_name(model), precision, f"{self.ours:.1f}", f"{self.theirs:.1f}", f"{self.ratio:.2f}x"]


def random_prompt(engine: Engine, length: int) -> list[int]:
    """Fresh random tokens, as llama-bench has, so that the prefix cache never helps."""
    return [random.randrange(100, engine.tokenizer.size) for _ in range(length)]


def prefill_speed(engine: Engine, tokens: int = PREFILL) -> float:
    return tokens / engine.generate(random_prompt(engine, tokens), max_tokens=1).prefill_seconds


def decode_speed(engine: Engine, prompt: list[int] | None = None, tokens: int = DECODE) -> float:
    prompt = prompt or random_prompt(engine, 1)
    return engine.generate(prompt, max_tokens=tokens + 1, ignore_eos=True).tokens_per_second


def alternate(ours: Callable[[], float], theirs: Callable[[], float], rounds: int) -> Versus:
    return Versus.of([(ours(), theirs()) for _ in range(rounds)])


def versus_prefill(settings: Settings, engine: Engine, gguf: Path, rounds: int, tokens: int = PREFILL) -> Versus:
    return alternate(partial(prefill_speed, engine, tokens), partial(settings.peer.prefill, gguf, tokens), rounds)


def versus_decode(settings: Settings, engine: Engine, gguf: Path, rounds: int, tokens: int = DECODE) -> Versus:
    return alternate(partial(decode_speed, engine, tokens=tokens), partial(settings.peer.decode, gguf, tokens), rounds)


def plain_rows(
    settings: Settings, engine: Engine, gguf: Path, rounds: int, name: str, condition: str = ""
) -> list[list[str]]:
    """Returns the rows of `VERSUS` for decode and for prefill."""
    precision = engine.manifest.quantization
    return [
        versus_decode(settings, engine, gguf, rounds).row(f"decode{condition}", name, precision),
        versus_prefill(settings, engine, gguf, rounds).row(f"prefill{condition}", name, precision),
    ]
