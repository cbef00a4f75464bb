"""peft's LoRA adapters, which are merged into their base's weights as those are converted."""

from gorgon.checkpoints.adapters.checkpoint import AdaptedCheckpoint
from gorgon.checkpoints.adapters.folders import base_of, is_adapter

__all__ = ["AdaptedCheckpoint", "base_of", "is_adapter"]
