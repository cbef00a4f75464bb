"""Finds the checkpoints whose config ties the output layer to the embedding, though the stored matrices differ.

Fine-tuning tools write such files. transformers then leaves the two untied, and so does Gorgon.
"""

from pathlib import Path

from gorgon.cache import Cache, JitPolicy
from gorgon.checkpoints.checkpoint import Checkpoint

_MARKER = "differs"


def breaks_its_tie(checkpoint: Checkpoint) -> bool:
    """Returns whether the checkpoint needs an output layer of its own, which its config does not ask for."""
    # Where the config is silent, the family's default may tie them.
    if not (checkpoint.has_weights and checkpoint.config.get("tie_word_embeddings", True)):
        return False
    embedding = checkpoint.embedding_name
    output = checkpoint.output_name
    if not (embedding and output):
        return False

    def compare(folder: Path) -> None:
        if checkpoint.differ(embedding, output):
            (folder / _MARKER).touch()

    # Proving two large matrices equal would take much of a cached load's time, so the answer is kept.
    cache = Cache()
    if cache.policy is not JitPolicy.ON:
        return checkpoint.differ(embedding, output)
    return (cache.obtain("tie", {"stamp": checkpoint.stamp()}, checkpoint.name, compare) / _MARKER).exists()
