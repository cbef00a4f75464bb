"""How close an embedder's results are to those from the hidden states of transformers."""

from dataclasses import dataclass

import numpy as np

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.torch_model import load_in_transformers
from gorgon.engine import Engine
from gorgon.errors import GorgonError
from gorgon.runtime.embedding.pooling import pool
from gorgon.runtime.embedding.request import PoolingRequest

_SAMPLES = (
    "How long does bread take to rise?",
    "Dough usually doubles in one to two hours in a warm kitchen, or overnight in a refrigerator.",
    "The bridge was closed for 14 months while its cables were replaced, at a cost of $38 million.",
    "def area(radius): return 3.14159 * radius ** 2",
    "Le train de nuit pour Vienne part à 19 h 12.",
    "yeast",
)


@dataclass(frozen=True)
class EmbeddingAgreement:
    texts: int
    relative_l2: float
    largest_error: float  # of any element
    least_cosine: float | None  # scores have none


def check_embedder(
    engine: Engine, checkpoint: Checkpoint, text: str | None
) -> tuple[EmbeddingAgreement, dict[str, np.ndarray]]:
    """Returns both sets of results too. Each line of `text` is one input, and the first is a reranker's query."""
    lines = list(_SAMPLES) if text is None else [line for line in text.splitlines() if line.strip()]
    if not lines:
        raise GorgonError("the text is empty; give a file with one text a line")
    task = engine.tasks[0]
    embedder = engine.embedder(task)
    if task == "rerank":
        request = embedder.prepare_pairs(lines[0], lines, truncate=True)
    else:
        request = embedder.prepare_texts(lines, truncate=True)
    embedder.run(request)
    ours = request.results
    reference = _reference_results(checkpoint, request)
    cosines = (ours * reference).sum(axis=1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(reference, axis=1)
    agreement = EmbeddingAgreement(
        texts=len(lines),
        relative_l2=float(np.linalg.norm(ours - reference) / np.linalg.norm(reference)),
        largest_error=float(np.abs(ours - reference).max()),
        least_cosine=float(cosines.min()) if task == "embed" else None,
    )
    return agreement, {"gorgon": ours, "transformers": reference}


def _reference_results(checkpoint: Checkpoint, request: PoolingRequest) -> np.ndarray:
    import torch

    model = load_in_transformers(checkpoint, torch.float32, base=True)
    results = []
    for text in request.texts:
        types = {} if text.types is None else {"token_type_ids": torch.tensor(text.types[None]).long()}
        with torch.no_grad():
            states = model(torch.tensor(text.ids[None]).long(), **types).last_hidden_state[0].numpy()
        results.append(pool(request.spec, states, text.skipped, request.results.shape[1]))
    return np.array(results)
