"""Measures what finished heads gain in the engine."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from gorgon.training.corpus import Example
from gorgon.training.teacher import open_engine

PROMPTS = 12
ANSWER_TOKENS = 128
SECONDS = 30.0  # after which no further prompt is begun


@dataclass
class Speed:
    prompts: int
    plain_tokens_per_second: float
    tokens_per_second: float
    tokens_per_step: float
    device: str = "cpu"


def measure(
    model: str, heads: Path, kind: str, held_out: Sequence[Example], context: int, device: str = "auto"
) -> Speed | None:
    """Times greedy decoding without and with the heads, in turns so that both meet the same load on the machine."""
    prompts = list(dict.fromkeys(tuple(example.prompt.tolist()) for example in held_out))[:PROMPTS]
    speculation = "eagle3" if kind == "eagle3" else "medusa"
    plain = []
    drafted = []
    with (
        open_engine(
            model, speculation=speculation, draft=str(heads), device=device, context_window_size=context
        ) as engine,
        open_engine(model, speculation="off", device=engine.device, context_window_size=context) as plain_engine,
    ):
        start = time.monotonic()
        for prompt in prompts:
            options = {"max_tokens": min(ANSWER_TOKENS, context - len(prompt)), "temperature": 0.0}
            plain.append(plain_engine.generate(list(prompt), **options))
            drafted.append(engine.generate(list(prompt), **options))
            if time.monotonic() - start > SECONDS:
                break
    # The first token comes from the prefill.
    tokens = sum(len(output.token_ids) - 1 for output in drafted)
    if tokens <= 0:
        return None
    return Speed(
        prompts=len(drafted),
        plain_tokens_per_second=tokens / sum(output.decode_seconds for output in plain),
        tokens_per_second=tokens / sum(output.decode_seconds for output in drafted),
        tokens_per_step=tokens / sum(output.steps for output in drafted),
        device=engine.device,
    )
