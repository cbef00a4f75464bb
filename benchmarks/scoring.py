"""What scoring a prompt (`echo` with `logprobs`) adds to its prefill."""

import time
from collections.abc import Iterator
from statistics import median

from benchmarks.alternating import PREFILL, prefill_speed, random_prompt
from benchmarks.page import Table
from benchmarks.settings import Settings
from gorgon import Engine

_ALTERNATIVES = 5


def scoring_seconds(engine: Engine) -> tuple[float, float, float]:
    """Returns a token's time in all, in the kernel that scores it, and outside the library."""
    prompt = random_prompt(engine, PREFILL)
    library = engine.internals.library
    library.time_kernels(True)
    began = time.perf_counter()
    engine.completions.create(prompt=prompt, echo=True, logprobs=_ALTERNATIVES, max_tokens=0)
    whole = time.perf_counter() - began
    kernels = library.time_kernels(False)
    scoring = sum(kernel.seconds for kernel in kernels if kernel.name == b"score_prompt")
    return whole / PREFILL, scoring / PREFILL, (whole - sum(kernel.seconds for kernel in kernels)) / PREFILL


def tables(settings: Settings) -> Iterator[Table]:
    with settings.engine(settings.model) as engine:
        engine.completions.create(prompt="Warm up", echo=True, logprobs=_ALTERNATIVES, max_tokens=0)
        rounds = [(1 / prefill_speed(engine), *scoring_seconds(engine)) for _ in range(settings.rounds(3))]
    columns = ("plain prefill", "scored prefill", "of that, the log-probabilities", "of that, outside the library")
    yield Table("scoring", columns, [[f"{median(times) * 1e3:.2f} ms" for times in zip(*rounds, strict=True)]])
