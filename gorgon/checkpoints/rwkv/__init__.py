"""RWKV's checkpoints, which come in several layouts and also as bare .pth files."""

from gorgon.checkpoints.rwkv.checkpoint import MODEL_TYPES, RwkvCheckpoint
from gorgon.checkpoints.rwkv.pth import PthCheckpoint

__all__ = ["MODEL_TYPES", "PthCheckpoint", "RwkvCheckpoint"]
