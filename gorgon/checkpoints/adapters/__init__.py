"""peft's LoRA adapters, which are merged into their base's weights as those are converted."""

from gorgon.checkpoints.adapters.checkpoint import AdaptedCheckpoint
from gorgon.checkpoints.adapters.folders import ADAPTER_FILES, base_of, is_adapter

__all__ = ["ADAPTER_FILES", "AdaptedCheckpoint", "base_of", "is_adapter"]
