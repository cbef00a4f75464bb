"""Checkpoints that give embeddings or rerank: how they are told from others, and what follows their last layer."""

from gorgon.checkpoints.embedders.folders import runtime_folder, write_embedder
from gorgon.checkpoints.embedders.tasks import library_config, tasks_of, tasks_of_gguf

__all__ = ["library_config", "runtime_folder", "tasks_of", "tasks_of_gguf", "write_embedder"]
