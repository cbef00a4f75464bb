"""Checkpoints that give embeddings or rerank: how they are told from others, and what follows their last layer."""

from gorgon.checkpoints.embedders.folders import runtime_folder, write_embedder
from gorgon.checkpoints.embedders.tasks import library_config, task_by_config, task_of

__all__ = ["library_config", "runtime_folder", "task_by_config", "task_of", "write_embedder"]
