"""A model's text files, which the runtime reads: the tokenizer, the chat template and the generation defaults."""

from gorgon.checkpoints.text.folders import cached_folder, read_folder
from gorgon.checkpoints.text.resolution import resolved_folder
from gorgon.checkpoints.text.sources import has_vocabulary, source_paths, text_sources

__all__ = ["cached_folder", "has_vocabulary", "read_folder", "resolved_folder", "source_paths", "text_sources"]
