"""What the benchmarks share: their flags, Gorgon's side of llama-bench, and medians over alternating rounds."""

import argparse
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

from gorgon import Engine
from gorgon.support.host import available_cores

PREFILL, DECODE = 512, 64
STAGES = (f"prefill {PREFILL}", f"decode {DECODE}")


def peer_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--llama-cpp", type=Path, help="a llama.cpp source tree; fetched and built if left out")
    parser.add_argument("--threads", type=int, default=available_cores())
    parser.add_argument("--rounds", type=int, default=5)
    return parser


def random_prompt(engine: Engine, length: int) -> list[int]:
    """Fresh random tokens, as llama-bench has, so that the prefix cache never helps."""
    return [random.randrange(100, engine.tokenizer.size) for _ in range(length)]


def decode_speed(engine: Engine, prompt: list[int]) -> float:
    return engine.generate(prompt, max_tokens=DECODE + 1, ignore_eos=True).tokens_per_second


def speeds(engine: Engine) -> tuple[float, float]:
    prompt = random_prompt(engine, PREFILL)
    return PREFILL / engine.generate(prompt, max_tokens=1).prefill_seconds, decode_speed(engine, prompt[:1])


def alternate(
    ours: Callable[[], Sequence[float]],
    theirs: Callable[[], Sequence[float]],
    rounds: int,
    names: Sequence[str] = STAGES,
    peer: str = "llama.cpp",
) -> tuple[float, float]:
    """Prints each speed's medians and median ratio, after a warm-up. Returns both medians of the last speed."""
    ours()
    pairs = [(ours(), theirs()) for _ in range(rounds)]
    for index, name in enumerate(names):
        mine, other = (median(pair[side][index] for pair in pairs) for side in (0, 1))
        ratio = median(first[index] / second[index] for first, second in pairs)
        print(f"  {name:12} Gorgon {mine:6.1f}/s   {peer} {other:6.1f}/s   median ratio {ratio:.2f}x", flush=True)
    return mine, other
