"""A model's text files, which the runtime reads: the tokenizer, the chat template and the generation defaults."""

from gorgon.checkpoints.text.folders import cached_folder

__all__ = ["cached_folder"]
