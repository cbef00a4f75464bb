"""Loads any kind of checkpoint into transformers, which is the reference for the engine and the teacher of heads."""

from typing import Any

from gorgon.checkpoints.checkpoint import Checkpoint
from gorgon.compiler.models import with_defaults
from gorgon.errors import GorgonError


def load_in_transformers(checkpoint: Checkpoint, dtype: Any, base: bool = False, **options: Any) -> Any:
    """Returns the family's own class, whatever code the checkpoint's auto_map names. It needs torch.

    A `base` model has no output layer, and ends with its hidden states.
    """
    import torch
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, MODEL_MAPPING

    config = with_defaults(checkpoint.config)
    families = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if hasattr(config, "text_config") else MODEL_FOR_CAUSAL_LM_MAPPING
    families = MODEL_MAPPING if base else families
    if type(config) not in families:
        raise GorgonError(f"transformers has no model of the type {config.model_type!r}; give one of another family")
    family = families[type(config)]
    if type(checkpoint) is Checkpoint:  # transformers cannot read the other kinds' files by itself
        return family.from_pretrained(checkpoint.folder, config=config, dtype=dtype, **options)
    tensors = {name: torch.tensor(checkpoint.read(name), dtype=dtype) for name in checkpoint.shapes}
    return family.from_pretrained(None, config=config, state_dict=tensors, dtype=dtype, **options)
