"""How far each engine's quantised model is from its own f16 one, by llama-perplexity's method, on the same text."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.page import Table
from benchmarks.settings import Settings
from gorgon.evaluation.agreement import Agreement
from gorgon.evaluation.prompts import read_prompts
from gorgon.runtime.scheduling.memory import Footprint
from gorgon.training.calibration import calibrate

CHUNKS = 4
CHUNK = 512
_CALIBRATION_TOKENS = 8192
_PEER_FORMATS = ("Q8_0", "Q4_0", "IQ4_NL")
_CATEGORY = "summarization"  # whose prompts are news articles


def logits(settings: Settings, model: str, quantization: str, text: str) -> tuple[np.ndarray, int]:
    """Of each chunk's second half, and the size of the weights."""
    with settings.engine(model, quantization) as engine:
        tokens = np.array(engine.tokenizer.encode(text)[: CHUNKS * CHUNK]).reshape(CHUNKS, CHUNK)
        rows = [engine.logits(chunk.tolist())[CHUNK // 2 : -1] for chunk in tokens]
        return np.concatenate(rows), Footprint.of(engine.manifest).weights


def row(name: str, size: int, kl: float, top1: float) -> list[str]:
    return [name, f"{size / 1e6:.1f}", f"{kl:.4f}", f"{top1:.1%}"]


def articles(settings: Settings) -> str:
    texts = [prompt.text or "" for prompt in read_prompts(settings.prompts) if prompt.category == _CATEGORY]
    if not texts:
        raise SystemExit(f"{settings.prompts} has no prompts of the category {_CATEGORY}")
    return "\n\n".join(texts)


def tables(settings: Settings) -> Iterator[Table]:
    text = articles(settings)
    rows = []
    with tempfile.TemporaryDirectory() as home:
        # A home of its own, so that the user's calibration is neither used nor replaced.
        with patch.dict(os.environ, GORGON_HOME=home):
            reference, _ = logits(settings, settings.model, "f16", text)
            for name, quantization in (("q8", "q8"), ("q4", "q4"), ("q4, calibrated", "q4")):
                if name != quantization:
                    calibrate(settings.model, _CALIBRATION_TOKENS, settings.threads)
                ours, size = logits(settings, settings.model, quantization, text)
                agreement = Agreement.between(ours, reference)
                rows.append(row(f"Gorgon {name}", size, agreement.mean_kl, agreement.top1))
        file = Path(home) / "text.txt"
        file.write_text(text, encoding="utf-8")
        for name, gguf, kl, top1 in settings.peer.divergences(settings.model, _PEER_FORMATS, file, CHUNKS, CHUNK):
            rows.append(row(f"llama.cpp {name}", gguf.stat().st_size, kl, top1))
    yield Table("quality", ("weights", "MB", "mean KL", "same top token"), rows)
