"""How far each engine's quantised model is from its own f16 one, by llama-perplexity's method, on the same text."""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.alternating import peer_flags
from benchmarks.llama_cpp import LlamaCpp
from gorgon import Engine
from gorgon.cli.chat import DEFAULT_MODEL
from gorgon.evaluation.agreement import Agreement
from gorgon.runtime.scheduling.memory import Footprint
from gorgon.support.files import read_text
from gorgon.training.calibration import calibrate

CHUNKS, CHUNK = 8, 512


def logits(model: str, quantization: str, text: str) -> tuple[np.ndarray, int]:
    """Of each chunk's second half, and the size of the weights."""
    with Engine(model, quantization, "off") as engine:
        tokens = np.array(engine.tokenizer.encode(text)[: CHUNKS * CHUNK]).reshape(CHUNKS, CHUNK)
        rows = [engine.logits(chunk.tolist())[CHUNK // 2 : -1] for chunk in tokens]
        return np.concatenate(rows), Footprint.of(engine.manifest).weights


def show(name: str, size: int, kl: float, top1: float) -> None:
    print(f"{name:24} {size / 1e6:6.1f} MB   mean KL {kl:.4f}   same top token {top1:.1%}", flush=True)


def main() -> None:
    parser = peer_flags(__doc__)
    parser.add_argument("text", type=Path, help=f"at least {CHUNKS * CHUNK} tokens")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    model, text = arguments.model, read_text(arguments.text)
    # A home of its own, so that the user's calibration is neither used nor replaced.
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, GORGON_HOME=home):
        reference, _ = logits(model, "f16", text)
        for name in ("q8", "q4", "q4 calibrated"):
            if "calibrated" in name:
                calibrate(model, 8192)
            ours, size = logits(model, name[:2], text)
            agreement = Agreement.between(ours, reference)
            show(f"Gorgon {name}", size, agreement.mean_kl, agreement.top1)
    peer = LlamaCpp(arguments.llama_cpp, arguments.threads)
    for name, gguf, kl, top1 in peer.divergences(model, ("Q8_0", "Q4_0", "IQ4_NL"), arguments.text, CHUNKS, CHUNK):
        show(f"llama.cpp {name}", gguf.stat().st_size, kl, top1)


if __name__ == "__main__":
    main()
