"""How close the engine's logits are to those of transformers."""

from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.torch_model import load_in_transformers
from gorgon.engine import Engine
from gorgon.errors import GorgonError
from gorgon.evaluation.embeddings import EmbeddingAgreement, check_embedder
from gorgon.formats.bundle import is_bundle
from gorgon.support.files import one_line, read_text

_OPENING = "The history of the city begins"


@dataclass(frozen=True)
class Agreement:
    tokens: int
    relative_l2: float
    mean_kl: float  # of ours from the reference, in nats
    max_kl: float
    top1: float

    @classmethod
    def between(cls, ours: np.ndarray, reference: np.ndarray) -> "Agreement":
        divergences = []
        for our_row, reference_row in zip(ours, reference, strict=True):
            log_q = _log_softmax(our_row.astype(np.float64))
            log_p = _log_softmax(reference_row.astype(np.float64))
            divergences.append(float(np.exp(log_p) @ (log_p - log_q)))
        error = float(np.linalg.norm(ours - reference) / np.linalg.norm(reference))
        same = float(np.mean(ours.argmax(1) == reference.argmax(1)))
        return cls(len(ours), error, float(np.mean(divergences)), max(divergences), same)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def check_model(
    model: str,
    quantization: str,
    text: Path | None,
    count: int,
    dump: Path | None,
    threads: int | None,
    device: str = "auto",
    adapter: str | None = None,
    kv_cache: str = "auto",
) -> Agreement | EmbeddingAgreement:
    """Compares the engine with transformers on `count` tokens of `text`, or of text that the model writes."""
    if find_spec("torch") is None:
        raise GorgonError("the reference runs on torch; run `pip install torch`")
    given = None if text is None else read_text(text)
    open_engine = partial(Engine, model, quantization, "off", threads=threads, adapter=adapter, kv_cache=kv_cache)
    with open_engine(device=device) as engine:
        checkpoint = Checkpoint.open(engine.name if is_bundle(model) else model, adapter=adapter)
        if "generate" not in engine.tasks:
            agreement, results = check_embedder(engine, checkpoint, given)
            _save(dump, results)
            return agreement
        count = min(count, engine.context_window_size)
        tokens = engine.tokenizer.encode(_OPENING if given is None else given)[:count]
        if given is None and len(tokens) < count:
            options = {"temperature": 0.8, "seed": 0, "ignore_eos": True}
            tokens += engine.generate(tokens, max_tokens=count - len(tokens), **options).token_ids
    # Longrope's frequencies follow the context here, and the number of tokens in transformers.
    with open_engine(device=engine.device, context_window_size=len(tokens) or 1) as engine:
        ours = engine.logits(tokens)
    reference = _reference_logits(checkpoint, tokens)
    _save(dump, {"tokens": np.array(tokens), "gorgon": ours, "transformers": reference})
    return Agreement.between(ours, reference)


def _save(dump: Path | None, arrays: dict[str, np.ndarray]) -> None:
    if dump is None:
        return
    try:
        dump.mkdir(parents=True, exist_ok=True)
        for name, values in arrays.items():
            np.save(dump / f"{name}.npy", values)
    except OSError as error:
        raise GorgonError(f"cannot write to {dump}: {one_line(error)}; choose another folder") from error


def _reference_logits(checkpoint: Checkpoint, tokens: list[int]) -> np.ndarray:
    import torch

    model = load_in_transformers(checkpoint, torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()
