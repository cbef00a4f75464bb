"""Finds a model's files by its name: on this machine, or on the Hugging Face Hub."""

from gorgon.checkpoints.hub.download import is_offline, safetensors_bytes
from gorgon.checkpoints.hub.failures import HubUnreachable
from gorgon.checkpoints.hub.folders import is_mlc, main_weight_file, weight_files
from gorgon.checkpoints.hub.locating import cached_folder, locate
from gorgon.checkpoints.hub.names import hub_id
from gorgon.checkpoints.hub.snapshots import free_bytes

__all__ = [
    "HubUnreachable",
    "cached_folder",
    "free_bytes",
    "hub_id",
    "is_mlc",
    "is_offline",
    "locate",
    "main_weight_file",
    "safetensors_bytes",
    "weight_files",
]
